"""Describes where a pool's blocks lie in memory, and shares that memory between processes.

Start with `layout.Layout`, which both sides of an attachment use. `tensors` derives a layout from
an engine's tensors. `shared` exports host memory so that a worker can map it. `cuda` does that for
GPU memory from cudaMalloc, and `cuda_virtual` for that of the driver's virtual-memory API.
`cuda_remappable` allocates memory of the last kind for an engine that sleeps.
"""
