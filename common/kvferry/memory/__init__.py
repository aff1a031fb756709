"""Describes where a pool's blocks lie in memory, and shares that memory between processes.

Start with `layout.Layout`, which both sides of an attachment use. `tensors` derives a layout from
an engine's tensors. `shared` and `cuda` export host and GPU memory so that a worker can map it.
"""
