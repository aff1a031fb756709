"""Copies to, from and within GPU memory. Nothing here loads CUDA until a GPU is first used.

Start with `device.py`, which runs a copy on one GPU. `pieces.py` computes the addresses,
`kernel.py` compiles `copy_blocks.cu`, and `gpus.py` tracks the GPUs that are open.
"""
