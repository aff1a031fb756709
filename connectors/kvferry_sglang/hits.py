"""Works out at which lengths a prefix can be restored, from the pages that a pool has."""

import numpy as np
from numpy.typing import NDArray


def lengths_with_whole_window(is_cached: NDArray[np.bool_], window_pages: int) -> set[int]:
    """Return each length in pages for which the last `window_pages` pages are cached.

    A recurrent state has a window of one page.
    """
    lengths = np.arange(1, len(is_cached) + 1)
    after_last_hole = np.maximum.accumulate(lengths * ~is_cached)
    return set(lengths[after_last_hole <= np.maximum(lengths - window_pages, 0)].tolist())
