"""Tenant tags, by which one tenant's blocks are found again in order to remove them.

A tag is a 31-bit hash of a prompt's cache salt. It is part of the released block metadata, so the
hash must never change. Two tenants may have one tag, in which case both lose their blocks.
"""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvferry.types.block_metadata import BLOCK_METADATA

TAG_OFFSET = 20
# Every tag has this bit, so that anything else in its place reads as no tag.
_IS_TAG = 1 << 31
# These are the two fields of the block metadata that say whose a block is; see docs/disk.md.
_FIELDS = np.dtype(
    {
        "names": ["tenant", "tail_tokens"],
        "formats": ["<u4", "<u2"],
        "offsets": [TAG_OFFSET, 42],
        "itemsize": BLOCK_METADATA.itemsize,
    }
)


def tenant_tag(salt: str | bytes) -> int:
    """Return the tag of a cache salt. It is never zero, even for the empty salt."""
    data = salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt
    digest = blake2b(data, digest_size=4, person=b"kvferry.tenant.1").digest()
    return int.from_bytes(digest, "little") | _IS_TAG


def may_belong_to(metadata: NDArray[np.void], *tenants: int) -> NDArray[np.bool_]:
    """Return whether each block has one of these tags, or has none and so may be anybody's.

    A partial block has no room for a tag, and a block stored by its keys alone was given none.
    """
    fields = metadata.view(_FIELDS)
    has_no_tag = (fields["tenant"] < _IS_TAG) | (fields["tail_tokens"] != 0)
    return np.asarray(has_no_tag | np.isin(fields["tenant"], tenants))
