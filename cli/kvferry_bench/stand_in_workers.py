"""Workers that only answer, so that one small machine can give a leader the load of a fleet.

Each has its own connection, speaks the real protocol, and reports every copy as done at once. They
have no memory, and run together in one child process.
"""

import asyncio
import subprocess
import sys
from typing import Any, Self

import uvloop

from kvferry.daemon.lifecycle import stop_with_parent
from kvferry.protocol.channels import Endpoint
from kvferry.v1 import types_pb2
from kvferry.v1 import worker_pb2 as pb
from kvferry_bench.errors import CheckFailed

ENGINE_POOL, ENGINE_BLOCKS = "engine", 1 << 16
_BLOCK_BYTES = 640 << 10


class StandInWorkers:
    """A context manager that joins groups of stand-ins to a leader, and names them in `groups`.

    Each group has a host pool and the attached pool `ENGINE_POOL`. The groups share their caches.
    """

    def __init__(self, leader: str, groups: int, ranks: int, host_blocks: int) -> None:
        self.groups = [f"group-{number}" for number in range(groups)]
        self._arguments = [leader, str(ranks), str(host_blocks), *self.groups]

    def __enter__(self) -> Self:
        command = [sys.executable, "-P", "-m", __name__, *self._arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        if not self._process.stdout.readline():
            raise CheckFailed("the stand-in workers could not join the leader")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def _hello(group: str, rank: int, ranks: int, host_blocks: int) -> pb.Hello:
    pools = [
        pb.PoolSpec(name="host", kind=types_pb2.POOL_KIND_HOST, capacity=host_blocks),
        pb.PoolSpec(
            name=ENGINE_POOL, kind=types_pb2.POOL_KIND_DEVICE, capacity=ENGINE_BLOCKS, memory_id=1
        ),
    ]
    format = types_pb2.Format(model_id="stand-in")
    return pb.Hello(
        group=group,
        rank=rank,
        ranks=ranks,
        holdings=pb.Holdings(format=format, block_bytes=_BLOCK_BYTES, pools=pools),
        data_port=pb.DataPort(address="127.0.0.1:1"),  # No stand-in ever connects to it.
    )


async def _answer_commands(leader: str, hello: pb.Hello, joined: asyncio.Event) -> None:
    """Join the leader, and report on every command. A heartbeat is answered with another."""
    method: Any = Endpoint(leader).connect_async().stream_stream
    link = method(
        "/kvferry.v1.WorkerService/Link",
        pb.LinkRequest.SerializeToString,
        pb.LinkResponse.FromString,
    )()
    await link.write(pb.LinkRequest(notices=[pb.Notice(hello=hello), pb.Notice(join=pb.Join())]))
    async for response in link:
        answer = pb.LinkRequest()
        for command in response.orders:
            kind = command.WhichOneof("kind")
            # A sender's copy has no target. It ends only when it is stopped.
            if kind in ("keep", "stop") or command.copy.HasField("target"):
                answer.notices.add().report.stamp = getattr(command, kind).stamp
        joined.set()
        if answer.notices or not response.orders:
            await link.write(answer)


async def _run(leader: str, ranks: int, host_blocks: int, groups: list[str]) -> None:
    """Start the stand-ins one after another, and print an empty line when all have joined."""
    async with asyncio.TaskGroup() as tasks:
        for group in groups:
            for rank in range(ranks):
                hello, joined = _hello(group, rank, ranks, host_blocks), asyncio.Event()
                tasks.create_task(_answer_commands(leader, hello, joined))
                await joined.wait()
        print(flush=True)


if __name__ == "__main__":
    stop_with_parent()
    uvloop.run(_run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
