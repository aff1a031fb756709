"""The kernels that copy bytes between scattered blocks in memory, with the GIL released.

Start with `copier.py`, which chooses between the kernels in `cpu/` and those in `cuda/`.
"""
