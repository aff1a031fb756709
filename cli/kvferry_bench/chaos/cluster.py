"""The cluster of a chaos run: its groups, its sizes and its time limits."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kvferry import Client, Shard
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.known_bytes import known_bytes
from kvferry_engine.local_cluster import LocalCluster

# A group of one rank tests recovery from disk most strictly, because no second rank can disagree
# with a wrong label and so invalidate its block.
RANKS_BY_GROUP = {"pair": 2, "single": 1, "twin": 1}
# Each receiver pulls from these groups' blocks, which nothing else uses. Pulls to and from the pair
# are re-split.
SOURCES_BY_RECEIVER = {
    "pair": {"twin": range(16, 24)},
    "single": {"twin": range(8), "pair": range(8)},
    "twin": {"single": range(8)},
}
TARGET_IDS = range(8, 16)
POOLS = "device", "host", "disk"
_LAYERS, _HEADS = 3, 2
_ROWS = 2 * _LAYERS  # A block has a row of heads for each layer's keys, and one for its values.
_MODEL = {"n_layer": _LAYERS, "n_head": _HEADS, "n_embd": 512, "dtype": "float16"}
BLOCK_BYTES = 96 << 10  # This is over all ranks.
POOL_BYTES = 64 * BLOCK_BYTES
OBJECT_STORE_BYTES = 64 << 20  # This is so small that objects are deleted all the time.
HEARTBEAT_TIMEOUT_S = 1.0
RECOVERY_TIMEOUT_S = 60  # Whatever should happen by itself must happen within this time.

# The workers' files go in these subfolders of the run's temporary folder.
DISK_FOLDER = "disk"
SOCKET_FOLDER = "sockets"


def block_data(ranks: int, content_ids: list[int]) -> list[bytes]:
    """Return each rank's heads of the blocks with these content ids, in a group of `ranks`."""
    whole = np.frombuffer(known_bytes(content_ids, 0, BLOCK_BYTES), np.uint8)
    by_rank = whole.reshape(-1, ranks, BLOCK_BYTES // _ROWS // ranks)
    return [by_rank[:, rank].tobytes() for rank in range(ranks)]


def shard_of(rank: int, ranks: int) -> Shard:
    """Return the layers and heads that one rank holds, as its engine must state them."""
    heads = range(rank * _HEADS // ranks, (rank + 1) * _HEADS // ranks)
    head_bytes = BLOCK_BYTES // _ROWS // _HEADS
    return Shard(layers=range(_LAYERS), heads=heads, rows=2, head_bytes=head_bytes)


def start_group(
    cluster: LocalCluster, client: Client, group: str, folder: Path, object_store: str | None
) -> None:
    """Start the workers of one group of `RANKS_BY_GROUP`, and wait until it is ready."""
    (model := folder / "config.json").write_text(json.dumps(_MODEL))
    ranks = RANKS_BY_GROUP[group]
    workers = cluster.add_group(
        ranks,
        group=group,
        log_level="error",
        model=model,
        model_id="chaos",
        copy_threads=2,
        disk_dir=folder / DISK_FOLDER,
        socket_dir=folder / SOCKET_FOLDER,
        peer_listen="127.0.0.1:0",
        object_store=object_store,
        object_store_size=OBJECT_STORE_BYTES,
        **{f"{pool}_size": POOL_BYTES // ranks for pool in POOLS},
    )
    # A restarted worker gets the data port that the system picked for its first run.
    for worker, state in zip(workers, client.wait_ready(group).workers.values(), strict=True):
        worker.settings["peer_listen"] = state.peer_address


def wait_until(condition: Callable[[], bool], failure: str) -> None:
    """Poll `condition`, and raise `CheckFailed` if it stays false for the recovery timeout."""
    deadline = time.monotonic() + RECOVERY_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise CheckFailed(f"after {RECOVERY_TIMEOUT_S} s, {failure}")
        time.sleep(0.01)
