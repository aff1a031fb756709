"""Checks that a chaos run has leaked no memory, file descriptors or files."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from kvferry_bench.chaos.cluster import DISK_FOLDER, SOCKET_FOLDER, wait_until
from kvferry_bench.errors import CheckFailed
from kvferry_bench.footprint import Footprint, footprint_of
from kvferry_engine.local_cluster import Daemon, LocalCluster

# The leader's malloc arenas take minutes to reach their size, so a shorter run cannot show a leak.
MIN_MEMORY_CHECK_S = 600
_MEMORY_TOLERANCE = 0.05
_DESCRIPTOR_TOLERANCE = 8  # The count varies a little as connections open and close.
# A worker keeps up to four connections to and from each peer.
_DESCRIPTORS_PER_PEER = 24


def count_descriptors(cluster: LocalCluster) -> list[int]:
    """Return the number of open file descriptors of this process, and then of each daemon."""
    pids = os.getpid(), *(daemon.pid for daemon in cluster.daemons)
    return [footprint_of(pid).descriptors for pid in pids]


def check_descriptors(cluster: LocalCluster, counts_before: list[int]) -> None:
    """Wait until no process has many more descriptors than `count_descriptors` gave earlier."""
    peers = [0, *(count_peers(daemon, cluster) for daemon in cluster.daemons)]
    limits = [
        before + _DESCRIPTOR_TOLERANCE + count * _DESCRIPTORS_PER_PEER
        for before, count in zip(counts_before, peers, strict=True)
    ]

    def within_limits() -> bool:
        counts = count_descriptors(cluster)
        return all(count <= limit for count, limit in zip(counts, limits, strict=True))

    wait_until(within_limits, "a process still has more file descriptors than at the start")


def count_peers(daemon: Daemon, cluster: LocalCluster) -> int:
    """Count the workers of other groups that a daemon may exchange blocks with."""
    if not daemon.settings.get("peer_listen"):
        return 0
    return sum(other.settings["group"] != daemon.settings["group"] for other in cluster.workers)


def check_files(cluster: LocalCluster, folder: Path) -> None:
    """Check that killed workers have left no sockets, and that disk pools keep to their size."""
    workers = len(cluster.workers)
    sockets = len(list((folder / SOCKET_FOLDER).iterdir()))
    if sockets > workers:
        raise CheckFailed(f"socket files have leaked: there are {sockets} for {workers} workers")
    disk_bytes = sum(file.stat().st_size for file in (folder / DISK_FOLDER).iterdir())
    if disk_bytes > (given := sum(worker.settings["disk_size"] for worker in cluster.workers)):
        raise CheckFailed(f"the disk pools take {disk_bytes:,} bytes, but were given {given:,}")


def medians_by_quarter(samples: Sequence[Footprint]) -> list[Footprint]:
    """Return the median footprint of each quarter of `samples`, which must number four or more."""
    medians = []
    for index in range(4):
        quarter = samples[index * len(samples) // 4 : (index + 1) * len(samples) // 4]
        resident_bytes = statistics.median_low(sample.resident_bytes for sample in quarter)
        descriptors = statistics.median_low(sample.descriptors for sample in quarter)
        medians.append(Footprint(resident_bytes, descriptors))
    return medians


def check_no_growth(
    process: str, quarters: Sequence[Footprint], duration_s: float, peers: int = 0
) -> None:
    """Raise `CheckFailed` if a process grew between the second quarter of a run and the last.

    The first quarter is a warm-up. In a run of less than `MIN_MEMORY_CHECK_S` that is too short, so
    memory is not checked, and the process may still be opening the connections to its `peers`.
    """
    early, late = quarters[1], quarters[-1]
    memory_grew = late.resident_bytes > early.resident_bytes * (1 + _MEMORY_TOLERANCE)
    if memory_grew and duration_s >= MIN_MEMORY_CHECK_S:
        raise CheckFailed(
            f"the memory of {process} has grown from {early.resident_bytes:,} to"
            f" {late.resident_bytes:,} bytes"
        )
    new_connections = peers * _DESCRIPTORS_PER_PEER if duration_s < MIN_MEMORY_CHECK_S else 0
    if late.descriptors > early.descriptors + _DESCRIPTOR_TOLERANCE + new_connections:
        raise CheckFailed(
            f"the file descriptors of {process} have grown from {early.descriptors} to"
            f" {late.descriptors}"
        )
