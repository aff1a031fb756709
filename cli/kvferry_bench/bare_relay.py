"""The floor of the control path: a transfer's messages and threads, with nothing in them."""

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
from kvferry_bench.figures import seconds


class BareRelay:
    """A message goes to a stand-in leader, to each rank, and back."""

    def __init__(self, ranks: int) -> None:
        self._processes = contextlib.ExitStack()
        address = self._start("leader")
        for _ in range(ranks):
            self._start("worker", address, GRPC_EXPERIMENTS="-event_engine_client")  # as ours has
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answer: Future[bytes] = Future()
        self._reader = threading.Thread(target=self._read, args=[address], daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.put(b"")
        self._reader.join()
        self._processes.close()

    def median_seconds(self, calls: int) -> float:
        return statistics.median(seconds(self._call) for _ in range(calls))

    def _call(self) -> None:
        self._answer = Future()
        self._requests.put(b"request")
        self._answer.result(60)

    def _read(self, address: str) -> None:
        with Endpoint(address).dial() as channel:
            session: Any = channel.stream_stream("/bare/Session")
            for answer in session(iter(self._requests.get, b"")):
                self._answer.set_result(answer)

    def _start(self, *arguments: str, **variables: str) -> str:
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)
        self._processes.enter_context(process)
        assert process.stdout is not None
        return str(process.stdout.readline().strip())


async def _lead() -> None:
    workers: list[Any] = []

    async def link(_: object, context: Any) -> None:
        workers.append(context)
        await context.send_initial_metadata(())
        await asyncio.Future()

    async def ask(worker: Any, request: bytes) -> None:
        await worker.write(request)
        await worker.read()

    async def session(requests: Any, context: Any) -> None:
        async for request in requests:
            await asyncio.gather(*(ask(worker, request) for worker in workers))
            await context.write(request)

    stream = grpc.stream_stream_rpc_method_handler
    methods: dict[str, Any] = {"Link": stream(link), "Session": stream(session)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


async def _work(address: str) -> None:
    link: Any = Endpoint(address).dial_async().stream_stream("/bare/Link")()
    await link.initial_metadata()
    print(flush=True)
    async for order in link:
        await link.write(order)


if __name__ == "__main__":
    stop_with_parent()
    uvloop.run(_lead() if sys.argv[1] == "leader" else _work(sys.argv[2]))
