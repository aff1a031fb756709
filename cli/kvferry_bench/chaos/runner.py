"""Runs a chaos or soak test from start to finish."""

import contextlib
import random
import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kvferry import Client
from kvferry.v1.cache_pb2 import Erase, EraseObjects
from kvferry_bench.chaos import leaks
from kvferry_bench.chaos.cluster import HEARTBEAT_TIMEOUT_S, RANKS_BY_GROUP, start_group
from kvferry_bench.chaos.faults import MAX_FAULTS_PER_BURST, inject_under_load
from kvferry_bench.chaos.load import GroupLoad
from kvferry_bench.chaos.operator import call_group
from kvferry_bench.chaos.soak import Soak
from kvferry_bench.errors import CheckFailed
from kvferry_bench.footprint import Footprint
from kvferry_bench.scratch import scratch_folder
from kvferry_engine.local_cluster import LocalCluster


@dataclass
class ChaosResult:
    """The summary of a run that passed. Its fields are the keys of the JSON output."""

    seed: int
    faults: Counter[str]  # The faults by kind, such as "kills of a worker".
    outcomes: Counter[str]  # The workloads' calls by outcome, as `Checker` counts them.
    checked_bytes: int
    footprints: dict[str, list[Footprint]]  # By process and quarter. Only a soak has any.


def run_chaos(
    fault_count: int,
    soak_s: float | None,
    seed: int | None,
    disk_dir: Path | None,
    object_store: str | None = None,
) -> ChaosResult:
    """Inject `fault_count` faults under load, or keep injecting for `soak_s` seconds if given.

    The seed picks the faults and the load. A `CheckFailed` names it, so that a run can be repeated.
    The workers use a new folder of `object_store`, which a run that passes empties again.
    """
    if seed is None:
        seed = secrets.randbits(32)
    if object_store:
        object_store = f"{object_store.rstrip('/')}/chaos-{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(scratch_folder(disk_dir)))
        cluster = LocalCluster(silence_limit=HEARTBEAT_TIMEOUT_S, log_level="error")
        stack.enter_context(cluster)
        loads = []
        for index, group in enumerate(RANKS_BY_GROUP):
            client = stack.enter_context(Client(cluster.address))
            start_group(cluster, client, group, folder, object_store)
            loads.append(GroupLoad(client, cluster.address, group, seed + index))
        descriptors_before = leaks.count_descriptors(cluster)
        rng = random.Random(seed)
        try:
            if soak_s:
                soak = Soak(cluster, soak_s)
                bursts = soak.burst_sizes()
                faults = inject_under_load(cluster, loads, bursts, soak.never_killed, rng)
                footprints = soak.check_footprints()
            else:
                faults = inject_under_load(cluster, loads, _burst_sizes(fault_count), (), rng)
                footprints = {}
            for load in loads:
                load.check_drained()
            if object_store:
                _empty_object_store(cluster.address)
            leaks.check_descriptors(cluster, descriptors_before)
            leaks.check_files(cluster, folder)
        except CheckFailed as failure:
            raise CheckFailed(f"{failure} (seed {seed})") from None
    outcomes = sum((load.checker.outcomes for load in loads), Counter[str]())
    checked_bytes = sum(load.checker.checked_bytes for load in loads)
    return ChaosResult(seed, faults, outcomes, checked_bytes, footprints)


def _empty_object_store(leader: str) -> None:
    """Erase every group's cache, so that none uploads again, and then erase all the objects."""
    for group in RANKS_BY_GROUP:
        call_group(leader, group, erase=Erase())
    call_group(leader, group, erase_objects=EraseObjects(all_models=True))


def _burst_sizes(fault_count: int) -> list[int]:
    starts = range(0, fault_count, MAX_FAULTS_PER_BURST)
    return [min(MAX_FAULTS_PER_BURST, fault_count - start) for start in starts]
