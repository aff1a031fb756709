"""Chooses the size of a private worker's host pool, when the engine's settings give none."""

from kvferry.daemon.settings import format_size
from kvferry_engine.logs import log

# The pool holds a copy of what the engine's own cache holds, so only the rest of it adds hits.
_TIMES_THE_ENGINES_CACHE = 2
_MIN_WANTED_BYTES = 4 << 30
# The engines are still growing when the pools are allocated, so the pools leave them half.
_SHARE_OF_FREE_MEMORY = 0.5
_ROUNDED_TO_BYTES = 2 << 20


def choose_host_size(engine_cache_bytes: int, free_bytes: int, workers: int) -> int:
    """Return the bytes for one of `workers` that start together and share `free_bytes`.

    `engine_cache_bytes` is the size of that worker's rank's own KV cache.
    """
    wanted = max(_TIMES_THE_ENGINES_CACHE * engine_cache_bytes, _MIN_WANTED_BYTES)
    affordable = int(free_bytes * _SHARE_OF_FREE_MEMORY) // workers
    return max(min(wanted, affordable) // _ROUNDED_TO_BYTES, 1) * _ROUNDED_TO_BYTES


def log_host_size(size: int, engine_cache_bytes: int, free_bytes: int, workers: int) -> None:
    """Say which size `choose_host_size` has chosen, and from what."""
    log.info(
        "kvferry's private workers get %s of host memory each (the engine's cache has %s for each"
        " rank, and %s is free for %d workers). Set host_size to change that",
        format_size(size),
        format_size(engine_cache_bytes),
        format_size(free_bytes),
        workers,
    )
