"""Random traffic that verifies every byte it reads back, for the demo, the load and chaos runs.

There are three workloads, each with a `run_round` method:

- `transfers` writes, copies and reads blocks by id.
- `cache` serves prompts through the prefix cache.
- `peers` pulls blocks from another group.

The workloads on one group share a `checker`, which is the place to start. `known_bytes` generates
the contents of their blocks, and `block_ranges` keeps them out of each other's blocks.

`fleet` is apart from these. It makes the calls of many engines for a benchmark, and moves no bytes.
"""
