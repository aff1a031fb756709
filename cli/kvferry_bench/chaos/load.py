"""The load that a chaos run keeps on each group."""

import threading
import time
from functools import partial

from kvferry import Blocks, Client, GroupState, KvferryError, shared_array
from kvferry_bench.chaos.cluster import (
    BLOCK_BYTES,
    POOLS,
    RANKS_BY_GROUP,
    RECOVERY_TIMEOUT_S,
    SOURCES_BY_RECEIVER,
    TARGET_IDS,
    block_data,
    shard_of,
    wait_until,
)
from kvferry_bench.chaos.operator import OperatorWorkload
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.cache import CacheWorkload
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.peers import PeerWorkload
from kvferry_bench.workloads.transfers import ENGINE_POOL, TransferWorkload

_ENGINE_BLOCKS = 8
# These outcomes occur without any fault. Their errors follow from cancellations and deletions.
_HEALTHY_OUTCOMES = {
    "ok",
    "hit",
    *(f"hit from {source}" for source in ("host", "disk", "peer", "object_store")),
    "object gone",
    "reset",
    "erase",
    "drain",
    "crossed",
    "prefilled",
    "block_empty",
    "cancelled",
    "dependency_failed",
}


class GroupLoad:
    """Plays one group's engine: attaches memory on each rank, and runs all workloads in a loop.

    `run` has a thread to itself. While it runs, other threads read only `healthy_rounds`, which
    counts the rounds that met no fault, and `last_trouble`, which describes the latest other one.
    """

    def __init__(self, client: Client, leader: str, group: str, seed: int) -> None:
        self._client = client
        self._group = group
        self.healthy_rounds = 0
        self.last_trouble = f"group {group} had no error"
        ranks = RANKS_BY_GROUP[group]
        engine_memory = [shared_array((_ENGINE_BLOCKS, BLOCK_BYTES // ranks)) for _ in range(ranks)]
        for rank, memory in enumerate(engine_memory):
            client.attach(
                ENGINE_POOL, memory, group=group, rank=rank, shards=[shard_of(rank, ranks)]
            )
        state = client.wait_ready(group)
        self.checker = checker = Checker(
            client, state, RECOVERY_TIMEOUT_S, partial(block_data, ranks)
        )
        self._transfer_workload = TransferWorkload(
            checker, seed, engine_memory, durable_pools=["disk"], cancel_probability=0.2
        )
        # All groups serve one shared tenant, and so hit each other's caches. Each also has a tenant
        # of its own, whose blocks its operator removes.
        self._cache_workload = CacheWorkload(checker, "shared", seed)
        self._workloads: list[
            TransferWorkload | CacheWorkload | OperatorWorkload | PeerWorkload
        ] = [
            self._transfer_workload,
            self._cache_workload,
            OperatorWorkload(checker, leader, CacheWorkload(checker, group, seed), seed),
        ]
        for sender, ids in SOURCES_BY_RECEIVER[group].items():
            ends = dict.fromkeys(POOLS, ids), dict.fromkeys(POOLS, TARGET_IDS)
            sender_data = partial(block_data, RANKS_BY_GROUP[sender])
            self._workloads.append(PeerWorkload(checker, sender, *ends, seed, sender_data))

    def run(self, stopping: threading.Event) -> None:
        """Run rounds of every workload until `stopping` is set."""
        outcomes = self.checker.outcomes
        while not stopping.is_set():
            before = outcomes.copy()
            for workload in self._workloads:
                workload.run_round()
            if not (troubles := set(outcomes - before) - _HEALTHY_OUTCOMES):
                self.healthy_rounds += 1
            else:
                errors = {each: self.checker.last_errors.get(each) for each in troubles}
                self.last_trouble = f"group {self._group} had {errors} at {time.strftime('%X')}"
                # The next round could overwrite a block that the fault has damaged.
                self._wait_ready()
                self._transfer_workload.verify_all()

    def check_drained(self) -> None:
        """Check that every block is right, that nothing is held, and that all blocks are usable.

        Call this after `run` has returned. It overwrites the group's pools.
        """
        self._transfer_workload.verify_all()
        wait_until(self._is_idle, f"group {self._group} still has transfers, leases or pins")
        state = self._wait_ready()
        assert state.cache is not None
        self._cache_workload.check_can_store(state.cache.tiers["host"].capacity)
        for pool in state.pools.values():
            tier = state.cache.tiers.get(pool.name)
            ids_outside_cache = range(pool.capacity - (tier.capacity if tier else 0))
            data = [bytes(len(ids_outside_cache) * BLOCK_BYTES // state.ranks)] * state.ranks
            try:
                self._client.write(Blocks(pool.name, ids_outside_cache, self._group), data)
            except KvferryError as error:
                raise CheckFailed(
                    f"pool {pool.name} of group {self._group} has blocks that can no longer be"
                    f" written: {error}"
                ) from None

    def _wait_ready(self) -> GroupState:
        try:
            return self._client.wait_ready(self._group, RECOVERY_TIMEOUT_S)
        except KvferryError as error:
            raise CheckFailed(f"group {self._group} did not recover by itself: {error}") from None

    def _is_idle(self) -> bool:
        state = self._wait_ready()
        if state.cache is None or state.cache.leases or state.cache.backlog:
            return False
        pinned = any(tier.pinned for tier in state.cache.tiers.values())
        return not (pinned or state.waiting or state.running or state.unsettled or state.offers)
