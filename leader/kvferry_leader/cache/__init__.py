"""The prefix cache: turns keys into transfers. Like the core, it has no I/O, clock or randomness.

All that is kept for each block lies in arrays, which neither the garbage collector nor the growth
of a dict ever stops the leader for. Row 0 of each stands for "none".
"""
