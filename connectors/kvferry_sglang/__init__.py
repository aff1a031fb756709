"""kvferry as a storage backend for SGLang's hierarchical cache. docs/sglang.md says how to use it.

SGLang keeps its KV in *pages*, and copies them from the GPU to *host pools* of its own: one for the
main KV, and others for a recurrent state, a sliding window, a sparse index or a draft model. A
storage backend moves pages between those pools and the outside.

Each of SGLang's ranks calls its own backend, at its own time and with its own page numbers. So the
ranks do not map onto the ranks of a kvferry group, which copy in step. Instead, all ranks on a
machine attach their host pools to one worker, which is a group of one rank. The keys keep their
pages apart, and let them share what they all have in common.

Start at `storage`, which implements SGLang's interface. Then:

- `pool_cache` looks up, reads and writes the pages of one host pool, within a time limit;
- `host_pools` finds where a pool's pages lie, and `blocks` cuts them into blocks of one size;
- `hits` finds the lengths at which a sliding window or a recurrent state can be restored;
- `identity` decides which engines may share pages, with the lists in `known_settings`;
- `startup` has all that the ranks agree on at the start, such as the private daemons;
- `resets` repeats a reset until it succeeds, and `metrics` feeds SGLang's histograms.

Whatever is not specific to SGLang, such as reconnecting and fencing, is in `kvferry_engine`.
"""

from kvferry_engine.logs import use_logger


def __getattr__(name: str) -> type:
    """Import the backend, and with it SGLang, only when SGLang asks for it."""
    if name != "KvferryStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry_sglang.versions import check_version

    use_logger("sglang.kvferry")
    # In a version that does not fit, the next import would fail with a far less helpful error.
    check_version()
    from kvferry_sglang.storage import KvferryStorage

    globals()[name] = KvferryStorage
    return KvferryStorage


__all__ = ["KvferryStorage"]
