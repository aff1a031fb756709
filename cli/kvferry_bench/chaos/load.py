"""The load that a chaos run keeps on each group."""

import threading

from kvferry import Blocks, Client, GroupState, KvferryError, shared_array
from kvferry_bench.chaos.cluster import (
    BLOCK_BYTES,
    POOLS,
    RANKS_BY_GROUP,
    RECOVERY_TIMEOUT_S,
    SENDER_BY_RECEIVER,
    wait_until,
)
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.cache import CacheWorkload
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.peers import PeerWorkload
from kvferry_bench.workloads.transfers import ENGINE_POOL, TransferWorkload

_ENGINE_BLOCKS = 8
# These outcomes occur without any fault. The errors among them follow from cancelled transfers.
_HEALTHY_OUTCOMES = {
    "ok",
    "hit",
    "crossed",
    "prefilled",
    "block_empty",
    "cancelled",
    "dependency_failed",
}


class GroupLoad:
    """Plays one group's engine: attaches memory on each rank, and runs all workloads in a loop.

    `run` has a thread to itself. While it runs, other threads read only `healthy_rounds`, which
    counts the rounds that met no fault.
    """

    def __init__(self, client: Client, group: str, seed: int) -> None:
        self._client = client
        self._group = group
        self.healthy_rounds = 0
        ranks = RANKS_BY_GROUP[group]
        engine_memory = [shared_array((_ENGINE_BLOCKS, BLOCK_BYTES)) for _ in range(ranks)]
        for rank, memory in enumerate(engine_memory):
            client.attach(ENGINE_POOL, memory, group=group, rank=rank)
        self.checker = Checker(client, client.wait_ready(group), RECOVERY_TIMEOUT_S)
        self._transfer_workload = TransferWorkload(
            self.checker, seed, engine_memory, durable_pools=["disk"], cancel_probability=0.2
        )
        self._cache_workload = CacheWorkload(self.checker, "chaos", seed, reset_probability=0.01)
        self._workloads: list[TransferWorkload | CacheWorkload | PeerWorkload] = [
            self._transfer_workload,
            self._cache_workload,
        ]
        if sender := SENDER_BY_RECEIVER.get(group):
            # Two groups pull from each other at once, so sources and targets must not overlap.
            source_ids = dict.fromkeys(POOLS, range(8))
            target_ids = dict.fromkeys(POOLS, range(8, 16))
            self._workloads.append(PeerWorkload(self.checker, sender, source_ids, target_ids, seed))

    def run(self, stopping: threading.Event) -> None:
        """Run rounds of every workload until `stopping` is set."""
        outcomes = self.checker.outcomes
        while not stopping.is_set():
            before = outcomes.copy()
            for workload in self._workloads:
                workload.run_round()
            if set(outcomes - before) <= _HEALTHY_OUTCOMES:
                self.healthy_rounds += 1
            else:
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
            data = [bytes(len(ids_outside_cache) * BLOCK_BYTES)] * state.ranks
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
