"""Block contents that can be regenerated from a number, so that any read can be verified."""

from collections.abc import Iterable

import numpy as np


def known_bytes(content_ids: Iterable[int], rank: int, block_bytes: int) -> bytes:
    """Return one pseudo-random block for each content id, concatenated.

    The bytes depend on the content id, the rank and the position within the block, so a copy that
    confuses any of these is noticed.
    """
    words = -(-block_bytes // 8)
    blocks = (np.random.SFC64([content_id, rank]).random_raw(words) for content_id in content_ids)
    return b"".join(block.tobytes()[:block_bytes] for block in blocks)
