"""The lower bound on a transfer's latency: its gRPC streams and threads, with no work in them."""

import asyncio
import contextlib
import os
import queue
import statistics
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import Any, Self

import grpc
import uvloop

from kvferry.daemon.lifecycle import stop_with_parent
from kvferry.protocol.channels import Endpoint
from kvferry_bench.measurement.timing import wall_seconds

_END_OF_REQUESTS = b""


class GrpcRelay:
    """Times a message from a client to a stub leader, on to a stub worker for each rank, and back.

    The stubs are child processes that only pass the message on. As in the real client, the caller
    queues a request, and another thread reads the response and completes a future.
    """

    def __init__(self, ranks: int) -> None:
        self._processes = contextlib.ExitStack()
        address = self._start_stub("leader")
        for _ in range(ranks):
            # The real worker switches gRPC's event engine off too.
            self._start_stub("worker", address, GRPC_EXPERIMENTS="-event_engine_client")
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._response: Future[bytes] = Future()
        self._reader = threading.Thread(target=self._read_responses, args=[address], daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.put(_END_OF_REQUESTS)
        self._reader.join()
        self._processes.close()

    def median_latency_s(self, calls: int) -> float:
        """Make `calls` round trips, one after another, and return their median latency."""
        return statistics.median(wall_seconds(self._call) for _ in range(calls))

    def _call(self) -> None:
        self._response = Future()
        self._requests.put(b"request")
        self._response.result(60)

    def _read_responses(self, address: str) -> None:
        with Endpoint(address).connect() as channel:
            session: Any = channel.stream_stream("/echo/Session")
            for response in session(iter(self._requests.get, _END_OF_REQUESTS)):
                self._response.set_result(response)

    def _start_stub(self, *arguments: str, **variables: str) -> str:
        """Start a stub process, and return the line that it prints when it is ready."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            env=os.environ | variables,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._processes.enter_context(process)
        assert process.stdout is not None
        return process.stdout.readline().strip()


async def _run_stub_leader() -> None:
    """Print this server's address, then answer each request once every worker has echoed it."""
    workers: list[Any] = []

    async def serve_worker(_: object, context: Any) -> None:
        workers.append(context)
        await context.send_initial_metadata(())
        await asyncio.Future()  # Returning would close the worker's stream.

    async def relay(worker: Any, request: bytes) -> None:
        await worker.write(request)
        await worker.read()

    async def serve_client(requests: Any, context: Any) -> None:
        async for request in requests:
            await asyncio.gather(*(relay(worker, request) for worker in workers))
            await context.write(request)

    handler = grpc.stream_stream_rpc_method_handler
    methods: dict[str, Any] = {"Link": handler(serve_worker), "Session": handler(serve_client)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


async def _run_stub_worker(leader_address: str) -> None:
    """Connect to the stub leader, print an empty line, then echo every command."""
    stream: Any = Endpoint(leader_address).connect_async().stream_stream("/echo/Link")()
    await stream.initial_metadata()
    print(flush=True)
    async for command in stream:
        await stream.write(command)


if __name__ == "__main__":
    stop_with_parent()
    uvloop.run(_run_stub_leader() if sys.argv[1] == "leader" else _run_stub_worker(sys.argv[2]))
