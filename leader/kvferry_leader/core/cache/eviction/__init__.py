"""Eviction: which of the cache's slots are free or pinned, and which block is evicted next.

Start with `slots`, which keeps that state and picks the victims. It evicts the lowest retention
priority first, and asks an eviction policy to choose among blocks of equal priority. `policy` has
the interface, whose default behaviour is LRU, and `learned` has the policy that caches use unless
told otherwise.

To add an eviction policy:

1. Subclass `policy.Policy` in a new file in this folder.
2. Add a value to `enum EvictionPolicy` in proto/kvferry/v1/cache.proto, and run `make proto`.
3. Map that value to the class in `_POLICIES`, in `registry.py`.
4. Map the policy's name to that value in `POLICIES`, in common/kvferry/types/layers.py.
5. Add the name to the type of `policy` in `Client.open_cache` (common/kvferry/client/blocking.py)
   and in the settings of `kvferry replay` (cli/kvferry_cli/replay.py).
6. Describe it under "What is evicted" in docs/cache.md, and run `make release` to record its name.

`kvferry replay TRACE --blocks 10k --policy NAME` then measures its hit rate without a cluster. A
caller chooses it with `Client.open_cache(policy=NAME)`, also for a cache that an engine has opened.
"""
