"""How fast blocks cross between groups with checksums on, against a plain stream and NIXL."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from kvferry import Client
from kvferry_bench import nixl
from kvferry_bench.figures import A, B, Figure, Shape, medians
from kvferry_bench.settings import BenchSettings
from kvferry_bench.stream import PlainStream
from kvferry_bench.traffic import Traffic
from kvferry_engine.local_cluster import LocalCluster

_BARS = {A: (0.85, 1.25), B: (0.65, 4)}  # against the stream, and against NIXL
_ROUTE = "device", "far/device"


def measure(settings: BenchSettings) -> Iterator[Figure]:
    pool_bytes, rounds = (16 << 20, 1) if settings.quick else (1 << 30, 11)
    for shape in (A, B):
        blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            own = shape.pools(device=blocks) | {"peer_listen": "127.0.0.1:0"}
            for group in ("default", "far"):
                cluster.add_group(1, group=group, log_level="warning", **own)
            yield from _measure_shape(client, shape, blocks, rounds)


def _measure_shape(client: Client, shape: Shape, blocks: int, rounds: int) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        traffic = stack.enter_context(Traffic(client, shape, blocks, _ROUTE))
        contenders: list[Callable[[], float]] = [
            partial(traffic.rate, *_ROUTE),
            partial(stack.enter_context(PlainStream()).rate, traffic.count * shape.block_bytes),
        ]
        if nixl.installed():
            rival = stack.enter_context(nixl.NixlTcp(shape, blocks, traffic.count))
            contenders += [partial(rival.rate, operation) for operation in ("READ", "WRITE")]
        value, stream, *rivals = medians(rounds, *contenders)
        traffic.check(*_ROUTE)
    name = f"group to group, shape {shape.name}"
    yield Figure(name, value, "GB/s", "a plain stream", stream, _BARS[shape][0])
    if rivals:
        yield Figure(name, value, "GB/s", "NIXL over TCP", max(rivals), _BARS[shape][1])
