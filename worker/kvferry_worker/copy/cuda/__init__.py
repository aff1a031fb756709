"""Pools in CUDA memory. Nothing here loads CUDA until a GPU is asked for."""
