"""The cluster of a chaos run: its groups, its sizes and its time limits."""

import time
from collections.abc import Callable
from pathlib import Path

from kvferry import Client
from kvferry_bench.errors import CheckFailed
from kvferry_engine.local_cluster import LocalCluster

# A group of one rank tests recovery from disk most strictly, because no second rank can disagree
# with a wrong label and so invalidate its block.
RANKS_BY_GROUP = {"pair": 2, "single": 1, "twin": 1}
SENDER_BY_RECEIVER = {"single": "twin", "twin": "single"}
POOLS = "device", "host", "disk"
BLOCK_BYTES = 96 << 10
POOL_BYTES = 64 * BLOCK_BYTES
HEARTBEAT_TIMEOUT_S = 1.0
RECOVERY_TIMEOUT_S = 60  # Whatever should happen by itself must happen within this time.

# The workers' files go in these subfolders of the run's temporary folder.
DISK_FOLDER = "disk"
SOCKET_FOLDER = "sockets"


def start_group(cluster: LocalCluster, client: Client, group: str, folder: Path) -> None:
    """Start the workers of one group of `RANKS_BY_GROUP`, and wait until it is ready."""
    workers = cluster.add_group(
        RANKS_BY_GROUP[group],
        group=group,
        log_level="error",
        block_bytes=BLOCK_BYTES,
        segments=6,
        copy_threads=2,
        disk_dir=folder / DISK_FOLDER,
        socket_dir=folder / SOCKET_FOLDER,
        peer_listen="127.0.0.1:0" if group in SENDER_BY_RECEIVER else None,
        **{f"{pool}_size": POOL_BYTES for pool in POOLS},
    )
    # A restarted worker gets the data port that the system picked for its first run.
    for worker, state in zip(workers, client.wait_ready(group).workers.values(), strict=True):
        worker.settings["peer_listen"] = state.peer_address or None


def wait_until(condition: Callable[[], bool], failure: str) -> None:
    """Poll `condition`, and raise `CheckFailed` if it stays false for the recovery timeout."""
    deadline = time.monotonic() + RECOVERY_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise CheckFailed(f"after {RECOVERY_TIMEOUT_S} s, {failure}")
        time.sleep(0.01)
