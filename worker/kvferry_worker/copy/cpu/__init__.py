"""Copies between regions of host memory.

`native.c` is the C extension, and `kernels.c` has its inner loop for each instruction set.
`strided.py` does the same with numpy, for an installation that had no compiler.
"""
