"""The Python client. Users import its classes from `kvferry`.

Start with `blocking.Client`. A call such as `Client.transfer` passes through these modules:

    blocking, cache   check the arguments and build the request
    core              gives the request an id and a future, and names the attachments that it uses
    cuda_gate         tells the leader to start it once the caller's CUDA event, if any, has fired
    session           sends it on the stream to the leader, and completes the future
    call_queue        keeps the session's calls in order until they are answered
    connection        is one gRPC channel, which the session replaces when it breaks

`asynchronous` wraps the same client for asyncio. `attachment` shares an engine's memory with a
worker, `read_write` moves the caller's own bytes, and `settlement` finds out when the workers have
stopped touching the blocks of a failed transfer.
"""
