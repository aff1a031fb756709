"""Bytes that can be made again from their name, so that any read can be checked."""

from collections.abc import Iterable

import numpy as np


def known_bytes(identities: Iterable[int], rank: int, block_bytes: int) -> bytes:
    """A block for each identity, joined. They differ between identities, ranks and positions."""
    words = -(-block_bytes // 8)
    blocks = (np.random.SFC64([identity, rank]).random_raw(words) for identity in identities)
    return b"".join(block.tobytes()[:block_bytes] for block in blocks)
