"""Block keys as arrays, and their hash. The eviction policies and the index both use them."""

import numpy as np
from numpy.typing import NDArray

# A key is a 16-byte digest that names a block and all the tokens before it. An array of n keys has
# the shape (n, 2), and a single key has the shape (1, 2).
Keys = NDArray[np.uint64]
Hashes = NDArray[np.uint64]

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93], np.uint64)
_HALF_WORD_BITS = np.uint64(32)


def hash_keys(keys: Keys) -> Hashes:
    """Return a 64-bit hash of each key.

    Keys should be digests already, but the bits are mixed so that plain counters spread out too.
    """
    hashes: Hashes = keys @ _MULTIPLIERS
    hashes ^= hashes >> _HALF_WORD_BITS
    hashes *= _MULTIPLIERS[0]
    return hashes
