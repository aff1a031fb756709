"""`kvferry bench --chaos` and `--soak`: kills and freezes real daemons while workloads run.

A run fails with `CheckFailed` if a read returns wrong bytes, a future never ends, the cluster does
not recover by itself, or anything leaks. Start with `runner`. It starts a `cluster`, keeps `load`
on each group with an `operator` among it, injects `faults`, and then looks for `leaks`. `soak`
makes a run last a given time, and watches for processes that grow.
"""
