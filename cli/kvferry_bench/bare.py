"""The baseline for the control path: a grpc.aio unary call to a process that does nothing."""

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

_CALLERS = 64


class BareCalls:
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

    def median_seconds(self, calls: int) -> float:
        return statistics.median(self._runner.run(self._call_in_turn(calls)))

    def rate(self, calls: int) -> float:
        """Calls a second, with many under way at once."""

        async def side_by_side() -> None:
            await asyncio.gather(*(self._call_in_turn(calls // _CALLERS) for _ in range(_CALLERS)))

        started = time.perf_counter()
        self._runner.run(side_by_side())
        return calls // _CALLERS * _CALLERS / (time.perf_counter() - started)

    async def _connect(self, port: int) -> None:
        self._channel = Endpoint(f"127.0.0.1:{port}").dial_async()
        self._call: Any = self._channel.unary_unary("/bare/Call")

    async def _call_in_turn(self, calls: int) -> list[float]:
        times = []
        for _ in range(calls):
            started = time.perf_counter()
            await self._call(b"request")
            times.append(time.perf_counter() - started)
        return times


async def _serve() -> None:
    async def answer(request: bytes, context: object) -> bytes:
        return request

    methods: dict[str, Any] = {"Call": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    stop_with_parent()
    uvloop.run(_serve())
