"""A group: the workers that together hold one model replica's KV, one for each rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from kvferry.errors import FormatMismatch, GroupNotReady, PoolExists, UnknownPool
from kvferry.types.format import (
    Format,
    encode_format,
    merge_formats,
    mismatch,
)
from kvferry.v1.transfer_pb2 import GroupState
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE
from kvferry.v1.worker_pb2 import PoolSpec
from kvferry.validation.ids import Index
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.reachability import Reachability
from kvferry_leader.core.cluster.resplit import RankBlock, split_of
from kvferry_leader.core.cluster.worker_session import WorkerSession


class Group:
    """Owns one group's joined workers, by rank, and its pools.

    The joined workers always agree on the format, and on what kind of pool each name is. A group
    is ready, and takes requests, while it has every rank, none of them is shutting down, and it
    is not changing its format.
    """

    def __init__(self, name: str, ranks: int, sharing_domain: str) -> None:
        self.name = name
        self.ranks = ranks
        self.sharing_domain = sharing_domain
        self.workers: dict[int, WorkerSession] = {}
        self.pools: dict[str, Pool] = {}  # These are the pools that at least one rank has.
        # The workers keep these bytes for later leaders. They hold the cache's config.
        self.metadata = b""
        self.last_worker_lost_at = 0.0
        # This is when an engine of the present format last left, or may last have been on its way.
        self.format_in_use_at = 0.0
        # While the group drains to change its format, this names the format that it gives up.
        self.setting_aside = ""
        # The operator has been warned that these groups may send this one another model's KV.
        self.senders_warned_about: set[str] = set()
        # An operator is draining the group or has drained it, so it is expected to leave.
        self.is_expected_to_leave = False

        # `refresh` derives the rest from the workers. The first three outlast a worker's absence.
        self.format = Format()
        self.block_bytes: list[int] = []  # by rank
        self.split = split_of(())
        self.ready = False
        self.model_id_is_from_engine = False  # No rank has, or may have, a --model-id.
        self.identities: set[str] = set()  # These are of the engines that have usable pools.
        self.has_data_ports = False
        self.object_stores: set[str] = set()  # These are the URLs, with "" for a worker with none.
        self.format_of_model = Format()  # This is the format without `model_id` and `split`.
        self.supports_slices = False  # No worker is of version 0.1.
        self.reachability = Reachability({})
        self.attachment_ids: set[int] = set()
        self.usable_pools: dict[str, Pool] = {}  # Every joined rank has these.

    @property
    def disk_stalled(self) -> bool:
        """Whether the disk of some rank has stopped answering."""
        return any(worker.disk_stalled for worker in self.workers.values())

    def check_ready(self) -> None:
        if not self.ready:
            absent = sorted(set(range(self.ranks)) - set(self.workers))
            draining = "is changing its format" if self.setting_aside else "is shutting down"
            why = f"lacks ranks {absent}" if absent else draining
            raise GroupNotReady(f"group {self.name} {why}", group=self.name)

    def find_pool(self, name: str) -> Pool:
        """Return the pool that a request names. Raise unless every rank is ready and has it."""
        self.check_ready()
        if name not in self.usable_pools:
            rank = min(rank for rank, worker in self.workers.items() if name not in worker.pools)
            has = ", ".join(self.workers[rank].pools) or "none"
            raise UnknownPool(
                f"rank {rank} of group {self.name} has no pool {name!r:.60}; it has: {has}",
                rank=rank,
            )
        return self.usable_pools[name]

    def check_same_model(self, worker: WorkerSession) -> None:
        """Raise FormatMismatch if a joining worker serves another model than this group."""
        if worker.ranks != self.ranks:
            raise mismatch("ranks", self.ranks, worker.ranks)
        merge_formats(self.format, worker.format)
        if worker.sharing_domain != self.sharing_domain:
            raise self.domain_mismatch(f"its rank {worker.rank}", worker.sharing_domain)

    def check_new_pools(self, format: Format, specs: Iterable[PoolSpec]) -> None:
        """Raise if one rank's new pools, or their format, contradict the other ranks."""
        merge_formats(self.format, format)
        for spec in specs:
            if self._specs_of(spec.name) and not self.pools[spec.name].is_same_kind(spec):
                raise PoolExists(
                    f"another rank of group {self.name} has a pool {spec.name} of another kind."
                    " Give this pool another name"
                )

    def add_pools(self, worker: WorkerSession, specs: Iterable[PoolSpec]) -> dict[str, Index]:
        """Add a worker's pools, and the worker too if it is new.

        Returns, by pool, the blocks on whose labels the ranks disagree. All must clear those.
        """
        self.workers[worker.rank] = worker
        conflicting = {}
        for spec in specs:
            labels = worker.labels.pop(spec.name, None)
            if spec.name not in self.pools or not self.pools[spec.name].is_same_kind(spec):
                self.pools[spec.name] = Pool(spec, labels)
            conflicting[spec.name] = self.pools[spec.name].merge_labels(worker.rank, spec, labels)
        self.refresh()
        return conflicting

    def remove_worker(self, worker: WorkerSession, now: float) -> None:
        del self.workers[worker.rank]
        self.last_worker_lost_at = now
        self.refresh()

    def refresh(self) -> None:
        """Update all that is derived from the workers. Call this after any change to them."""
        workers = self.workers.values()
        if workers:
            self.format = reduce(merge_formats, (worker.format for worker in workers))
            self.format_of_model = replace(self.format, model_id="", split="")
            self.model_id_is_from_engine = all("model_id" in w.from_engines for w in workers)
        complete = len(workers) == self.ranks
        draining = self.setting_aside or any(worker.leaving for worker in workers)
        self.ready = complete and not draining
        if complete:
            by_rank = [self.workers[rank] for rank in range(self.ranks)]
            self.block_bytes = [worker.block_bytes for worker in by_rank]
            blocks = (RankBlock(w.block_bytes, w.shards, w.stripe_ranks) for w in by_rank)
            self.split = split_of(tuple(blocks))
            self.supports_slices = all(worker.supports_long_pulls for worker in workers)
        self.has_data_ports = all(worker.data_port.address for worker in workers)
        self.object_stores = {worker.object_store for worker in workers}
        self.reachability = Reachability({worker.rank: worker.location for worker in workers})
        self.attachment_ids = {
            spec.attachment_id for worker in workers for spec in worker.pools.values()
        }
        self.usable_pools = {}
        for name, pool in list(self.pools.items()):
            specs = self._specs_of(name)
            if specs and len(specs) == len(workers):
                pool.capacity = min(spec.capacity for spec in specs)
                pool.is_striped = self.split.is_striped and pool.kind != POOL_KIND_DEVICE
                identities = {spec.identity for spec in specs}
                pool.identity = identities.pop() if len(identities) == 1 else ""
                self.usable_pools[name] = pool
            elif not specs and (pool.attached or complete):
                # A pool that workers own is kept while they are absent. Otherwise a write that
                # failed meanwhile would leave the old content valid when they return.
                del self.pools[name]
        self.identities = {pool.identity for pool in self.usable_pools.values() if pool.identity}

    def describe(self) -> GroupState:
        pools = [pool.describe() for pool in self.usable_pools.values()]
        for pool in pools:
            kinds = {worker.memory_kind(pool.name) for worker in self.workers.values()}
            pool.memory = "+".join(sorted(kinds))
        return GroupState(
            name=self.name,
            ready=self.ready,
            ranks=self.ranks,
            format=encode_format(self.format),
            workers=[self.workers[rank].describe() for rank in sorted(self.workers)],
            pools=pools,
            sharing_domain=self.sharing_domain,
        )

    def domain_mismatch(self, whose: str, domain: str) -> FormatMismatch:
        """Return the error for a worker or a group, `whose`, that has another sharing domain."""
        ours, theirs = (repr(name) if name else "none" for name in (self.sharing_domain, domain))
        return FormatMismatch(
            f"group {self.name} has the sharing domain {ours}, and {whose} has {theirs}. If they"
            " serve the same weights, start their workers with the same --sharing-domain",
            field="sharing_domain",
        )

    def _specs_of(self, pool: str) -> list[PoolSpec]:
        """Return the description of this pool from each rank that has it."""
        return [worker.pools[pool] for worker in self.workers.values() if pool in worker.pools]
