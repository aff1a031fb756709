"""The code behind `kvferry bench`, `load`, `demo` and `replay`, whose entries are in kvferry_cli.

- `suites` has the benchmarks, one module each. Start there.
- `baselines` has what the benchmarks compare kvferry with, such as memcpy, NIXL and plain gRPC.
- `chaos` kills and freezes real daemons under load.
- `replay` computes the hit rate of a trace of requests.
- `workloads` generates random traffic and verifies every byte that it reads back.
- `measurement` has the timers, block shapes and result type that the others share.

Single modules serve several of these: `vllm_engine` and `sglang_server` run an engine in a child
process, `sglang_pools` makes SGLang's host pools without one, `stand_in_workers` runs workers that
only answer, `footprint` reads a process's memory and descriptors, `scratch` makes temporary
folders, and `errors` has the error for a failed check.
"""
