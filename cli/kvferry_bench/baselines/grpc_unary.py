"""The baseline for the control path: a grpc.aio unary call to a process that only echoes it.

Figures call this baseline a "bare call".
"""

import asyncio
import statistics
import subprocess
import sys
import time
from typing import Any, Self

import grpc
import uvloop

from kvferry.daemon.lifecycle import stop_with_parent
from kvferry.protocol.channels import Endpoint

_CONCURRENT_CALLERS = 64


class GrpcUnaryEcho:
    """A context manager that starts an echo server in a child process and times calls to it."""

    def __enter__(self) -> Self:
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._server.stdout is not None
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._runner.run(self._connect(int(self._server.stdout.readline())))
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.run(self._channel.close())
        self._runner.close()
        self._server.communicate()

    def median_latency_s(self, calls: int) -> float:
        """Make `calls` calls, one after another, and return their median latency."""
        return statistics.median(self._runner.run(self._time_sequential_calls(calls)))

    def calls_per_second(self, calls: int) -> float:
        """Make about `calls` calls, many of them at once, and return the throughput."""
        calls_each = calls // _CONCURRENT_CALLERS

        async def call_concurrently() -> None:
            callers = (self._time_sequential_calls(calls_each) for _ in range(_CONCURRENT_CALLERS))
            await asyncio.gather(*callers)

        started = time.perf_counter()
        self._runner.run(call_concurrently())
        return calls_each * _CONCURRENT_CALLERS / (time.perf_counter() - started)

    async def _connect(self, port: int) -> None:
        self._channel = Endpoint(f"127.0.0.1:{port}").connect_async()
        self._call: Any = self._channel.unary_unary("/echo/Call")

    async def _time_sequential_calls(self, calls: int) -> list[float]:
        latencies_s = []
        for _ in range(calls):
            started = time.perf_counter()
            await self._call(b"request")
            latencies_s.append(time.perf_counter() - started)
        return latencies_s


async def _serve() -> None:
    """Run the echo server, and print its port for the parent process."""

    async def echo(request: bytes, context: object) -> bytes:
        return request

    methods: dict[str, Any] = {"Call": grpc.unary_unary_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    stop_with_parent()
    uvloop.run(_serve())
