"""The benchmarks of `kvferry bench`, one suite in each module.

A suite is a function `measure(config)` that starts its own leader and workers on this machine and
yields figures. It measures from the Python client, alternating with a baseline where there is one.
`runner` lists the suites and runs them, and `copying` is a typical one to read first.

- `copying`, `gpu`, `disk` and `peers` measure bandwidth, with the help of `timed_transfers`.
- `resplit` measures it between different parallelisms, and `object_store` from an object store.
- `control` measures the overhead of a transfer, and `growth` how that changes with scale.
- `cache` measures lookups and stores, and `recovery` a restart of the leader.
- `fleet` measures how many engines one leader can serve.
- `vllm` and `sglang` measure a real engine with its connector.
- `config` has the options that every suite receives.

To add a suite, write its module and list it in `runner`. If it runs by default, also add its name
to `SuiteName` in kvferry_cli/bench.py.
"""
