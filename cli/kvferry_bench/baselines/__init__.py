"""What the benchmarks compare kvferry with, one baseline in each module.

A baseline does the same job as kvferry, or the least that the job could cost, and has a method that
returns one sample. NIXL, torch, obstore and LMCache are optional, so they are imported only when
used. A baseline that needs a second process runs its own module as that process.

- `memcpy`, `gpu_memcpy` and `torch_copy` copy between buffers in one process.
- `checksummed_file` hashes blocks, and writes or reads them in a file.
- `tcp_stream` sends bytes between two processes.
- `nixl` copies in memory, to a file and over TCP.
- `obstore_reads` reads from an object store.
- `grpc_unary` and `grpc_relay` make gRPC calls that do no work.
- `lmcache` runs another KV cache for vLLM.
"""
