"""How fast blocks move to and from disk with checksums on, against NIXL where it is installed."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from kvferry import Client
from kvferry_bench import nixl
from kvferry_bench.figures import A, B, Figure, Shape, medians
from kvferry_bench.settings import BenchSettings
from kvferry_bench.traffic import Traffic
from kvferry_engine.local_cluster import LocalCluster

_ROUTES = [route for pool in ("host", "device") for route in [(pool, "disk"), ("disk", pool)]]


def measure(settings: BenchSettings) -> Iterator[Figure]:
    pool_bytes, rounds = (16 << 20, 1) if settings.quick else (2 << 30, 15)
    for shape in (A, B):
        blocks = pool_bytes // shape.block_bytes
        with (
            settings.scratch_folder() as folder,
            LocalCluster(log_level="warning") as cluster,
            Client(cluster.address) as client,
        ):
            pools = shape.pools(device=blocks, host=blocks, disk=blocks + 2)
            cluster.add_group(disk_dir=folder, log_level="warning", **pools)
            yield from _measure_shape(client, shape, blocks, Path(folder), rounds)


def _measure_shape(
    client: Client, shape: Shape, blocks: int, folder: Path, rounds: int
) -> Iterator[Figure]:
    direct = client.wait_ready().workers[0].disk_mode.startswith("direct")
    with contextlib.ExitStack() as stack:
        traffic = stack.enter_context(Traffic(client, shape, blocks, ["device", "host", "disk"]))
        rival = None
        if direct and nixl.installed():
            rival = nixl.NixlPosix(folder / "nixl", shape, blocks, traffic.count)
            stack.enter_context(rival)
        for source, target in _ROUTES:
            segmented = "device" in (source, target)
            contenders: list[Callable[[], float]] = [partial(traffic.rate, source, target)]
            if rival:
                operation = "WRITE" if target == "disk" else "READ"
                contenders.append(partial(rival.rate, operation, segmented))
            value, *baselines = medians(rounds, *contenders)
            name = f"{source} to {target}{'' if direct else ' (buffered)'}, shape {shape.name}"
            if not baselines:
                yield Figure(name, value, "GB/s")
            elif segmented:
                yield Figure(name, value, "GB/s", "NIXL", baselines[0], 3 if shape is B else None)
            else:
                yield Figure(name, value, "GB/s", "NIXL", baselines[0], 0.90)
        traffic.check("disk", "host", "disk", "device", "disk")
