"""Moves bytes between scattered blocks, with the GIL released."""
