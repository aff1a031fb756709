"""Bandwidth to and from the disk pool with checksums on, compared with NIXL if it is installed."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from kvferry import Client
from kvferry_bench.baselines import nixl
from kvferry_bench.baselines.checksummed_file import ChecksummedFile
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A, SHAPE_B, Shape
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.scratch import scratch_folder
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.suites.timed_transfers import TimedTransfers
from kvferry_engine.local_cluster import LocalCluster

_ROUTES = [("host", "disk"), ("disk", "host"), ("device", "disk"), ("disk", "device")]
# The lowest acceptable ratios to NIXL, for the host pool and for the segmented device pool.
_WHOLE_BLOCK_GOAL = 0.95
_SEGMENTED_GOALS = {SHAPE_B: 3}


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the bandwidth of each route for shapes A and B."""
    pool_bytes, rounds = (16 << 20, 1) if config.quick else (2 << 30, 15)
    for shape in (SHAPE_A, SHAPE_B):
        pool_blocks = pool_bytes // shape.block_bytes
        with (
            scratch_folder(config.disk_dir) as folder,
            LocalCluster(log_level="warning") as cluster,
            Client(cluster.address) as client,
        ):
            # The disk's size also covers its header and index, hence the two extra blocks.
            disk_blocks = pool_blocks + 2
            pools = shape.worker_settings(device=pool_blocks, host=pool_blocks, disk=disk_blocks)
            cluster.add_group(disk_dir=folder, log_level="warning", **pools)
            yield from _measure_shape(client, shape, pool_blocks, Path(folder), rounds)


def _measure_shape(
    client: Client, shape: Shape, pool_blocks: int, folder: Path, rounds: int
) -> Iterator[Figure]:
    direct_io = client.wait_ready().workers[0].disk_mode.startswith("direct")
    with contextlib.ExitStack() as stack:
        transfers = TimedTransfers(client, shape, pool_blocks, ["device", "host", "disk"])
        stack.enter_context(transfers)
        posix = None
        if direct_io and nixl.is_installed():
            posix = nixl.NixlPosix(folder / "nixl", shape, pool_blocks, transfers.transfer_blocks)
            stack.enter_context(posix)
            floor = ChecksummedFile(
                posix.descriptor, posix.memory, shape.block_bytes, transfers.transfer_blocks
            )
        for source, target in _ROUTES:
            segmented = "device" in (source, target)
            measurements: list[Callable[[], float]] = [partial(transfers.bandwidth, source, target)]
            if posix:
                operation = "WRITE" if target == "disk" else "READ"
                measurements.append(partial(posix.bandwidth, operation, segmented))
                if not segmented:
                    measurements.append(partial(floor.bandwidth, target == "disk"))
            value, *baselines = interleaved_medians(rounds, *measurements)
            name = f"{source} to {target}{'' if direct_io else ' (buffered)'}, shape {shape.name}"
            if baselines:
                goal = _SEGMENTED_GOALS.get(shape) if segmented else _WHOLE_BLOCK_GOAL
                yield Figure(name, value, "GB/s", "NIXL", baselines[0], at_least=goal)
            else:
                yield Figure(name, value, "GB/s")
            for floor_value in baselines[1:]:
                floor_name = f"{name}: checksums and I/O alone"
                yield Figure(floor_name, floor_value, "GB/s", "NIXL", baselines[0])
        transfers.verify("disk", "host", "disk", "device", "disk")
