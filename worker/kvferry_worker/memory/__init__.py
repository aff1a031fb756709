"""Pools, their labels, and the memory behind them.

Start with `pools.py`. `inventory.py` holds all of a worker's pools, and `storage.py` is what a
backend implements to add a pool that is not in memory. `host.py`, `gpu.py` and `mappings.py` obtain
and release each kind of memory, and `region.py` pairs memory with the layout of its blocks.
`slices.py` presents a part of each block as a smaller block, and `numa.py` puts the pools near the
worker's GPU.
"""
