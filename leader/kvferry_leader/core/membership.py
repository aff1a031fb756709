"""What happens when a worker connects, joins its group, changes its pools, leaves or is lost."""

import numpy as np

from kvferry.errors import (
    FormatMismatch,
    GroupNotReady,
    InvalidRequest,
    KvferryError,
    PoolDetached,
    RankTaken,
    WorkerLost,
    encode_error,
)
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.protocol.upgrades import SET_ASIDE_AS
from kvferry.types.format import check_same_format, decode_format, merge_formats
from kvferry.types.shards import check_replicas, decode_shards
from kvferry.v1.types_pb2 import Welcome
from kvferry.v1.worker_pb2 import (
    FormatRequest,
    Hello,
    Holdings,
    Order,
    PoolSpec,
    StripeRequest,
    Verdict,
)
from kvferry.validation import limits
from kvferry_leader.core import format_changes
from kvferry_leader.core.cache.manager import CacheManager
from kvferry_leader.core.cluster.cluster import Cluster
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.stripes import check_stripes, choose_stripe_ranks
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Disconnect, Effect, LogWarning, SendCommand
from kvferry_leader.core.handoff.manager import HandoffManager
from kvferry_leader.core.transfers.manager import TransferManager


class Membership:
    """Changes the cluster's workers and pools, and tells the copies, caches and handoffs of it.

    It is the only code that adds or removes a worker, a pool or a group.
    """

    def __init__(
        self,
        cluster: Cluster,
        transfers: TransferManager,
        caches: CacheManager,
        handoffs: HandoffManager,
        welcome: Welcome,
        effects: list[Effect],
    ) -> None:
        self.leader_is_draining = False
        self._cluster, self._transfers = cluster, transfers
        self._caches, self._handoffs = caches, handoffs
        self._welcome, self._effects = welcome, effects

    def connect(self, hello: Hello, now: float) -> WorkerSession:
        """Open a session for a worker's new stream. The worker is in no group until `join`."""
        limits.WORKERS.check(len(self._cluster.workers) + 1)
        worker = WorkerSession(hello, HeartbeatTimer(self._welcome.silence_limit_s, now))
        self._cluster.workers[worker] = None
        return worker

    def vacate_rank(self, worker: WorkerSession, now: float) -> None:
        """End a joining worker's earlier session. Raise if another process has its rank."""
        group = self._cluster.groups.get(worker.group_name)
        if group and (current := group.workers.get(worker.rank)):
            if current.incarnation != worker.incarnation:
                other = current.describe()
                raise RankTaken(f"{worker} is held by process {other.pid} on {other.hostname}")
            # The same process has reconnected before the leader noticed that its stream broke.
            self._disconnect(current, "lost its connection", now)

    def join(self, worker: WorkerSession, now: float) -> None:
        """Add a worker to its group, and keep only the blocks on which all ranks agree."""
        self._check_pool_count(worker, added=0)
        group = self._find_or_add_group(worker)
        group.check_new_pools(worker.format, worker.pools.values())
        check_stripes(worker, worker.stripe_ranks, worker.block_bytes, worker.shards, group.workers)
        worker.joined, group.format_in_use_at = True, now
        self._effects.append(SendCommand([worker], Order(welcome=self._welcome)))
        self._transfers.fencing.on_rank_replaced(group, worker.rank, worker)
        self._merge_pools(group, worker, list(worker.pools.values()))
        self._transfers.fencing.reserve_stuck_blocks(group, worker, now)
        self._restore_cache(group, now)

    def request_format(self, worker: WorkerSession, request: FormatRequest, now: float) -> None:
        """Tell a worker whether its engine fits the group. If it is time to, change the format."""
        group = self._cluster.group_of(worker)
        try:
            if conflict := format_changes.find_conflict(group, worker, request):
                format_changes.check_may_change(group, conflict, now, self._welcome.silence_limit_s)
                self._begin_format_change(group, conflict, now)
                group.check_ready()  # This raises, and the engine asks again.
            verdict, group.format_in_use_at = format_changes.accept(group, request), now
        except KvferryError as error:
            verdict = Verdict(error=encode_error(error))
        self._effects.append(SendCommand([worker], Order(verdict=verdict)))

    def request_stripes(self, worker: WorkerSession, request: StripeRequest) -> None:
        """Tell a worker with which of its replicas to share one copy of each block."""
        group = self._cluster.group_of(worker)
        try:
            replicas = check_replicas(request.replicas, worker.rank, group.ranks)
            group.check_ready()
            verdict = Verdict(stripe_ranks=choose_stripe_ranks(worker, replicas, group.workers))
        except KvferryError as error:
            verdict = Verdict(error=encode_error(error))
        self._effects.append(SendCommand([worker], Order(verdict=verdict)))

    def add_pools(self, worker: WorkerSession, added: Holdings, now: float) -> None:
        """Accept or refuse a worker's new pools, and answer it with a `Verdict`."""
        group, verdict = self._cluster.group_of(worker), Verdict()
        try:
            worker.check_new_pools(added)
            self._check_pool_count(worker, len(added.pools))
            format = decode_format(added.format)
            group.check_new_pools(format, added.pools)
            shards = decode_shards(added.shards, added.block_bytes)
            stripe_ranks = tuple(added.stripe_ranks)
            check_stripes(worker, stripe_ranks, added.block_bytes, shards, group.workers)
            format_changes.check_new_pools(group, added.pools)
            if any(pool.describe().used for pool in group.pools.values()):
                # The format may not change under existing blocks. The worker checks that too,
                # but it does not know of blocks whose writes have not reached it yet.
                check_same_format(group.format, merge_formats(group.format, format))
        except KvferryError as error:
            verdict.error.CopyFrom(encode_error(error))
        self._effects.append(SendCommand([worker], Order(verdict=verdict)))
        if not verdict.HasField("error"):
            worker.add_pools(added)
            self._merge_pools(group, worker, list(added.pools))
            if not all(spec.memory_id for spec in added.pools):  # The cache may have a new tier.
                self._restore_cache(group, now)

    def detach_pool(self, worker: WorkerSession, name: str, now: float) -> None:
        """Remove an engine's pool from a worker, and stop the copies that use it."""
        if name not in worker.pools or not worker.pools[name].memory_id:
            raise InvalidRequest(f"the worker has no attached pool {name!r:.60} to drop")
        group, scheduler = self._cluster.group_of(worker), self._transfers.scheduler
        del worker.pools[name]
        group.format_in_use_at = now
        group.refresh()
        for copy in scheduler.copies_of(group):
            if any(blocks.pool.name == name for blocks in copy.claimed_blocks):
                error = PoolDetached(f"pool {name} was detached from {worker}", rank=worker.rank)
                scheduler.stop(copy, error)

    def begin_leaving(self, worker: WorkerSession, now: float) -> None:
        """Start a worker's shutdown. Its group takes no new requests, and offloads its cache."""
        worker.leaving = True
        group = self._cluster.group_of(worker)
        group.refresh()
        self._handoffs.stop_waiting(WorkerLost(f"{worker} is leaving", rank=worker.rank), group)
        self._caches.flush(group, now)

    def remove(self, worker: WorkerSession, why: str, now: float) -> None:
        """End a worker's session, and fail its group's copies. `why` completes their error."""
        self._cluster.workers.pop(worker, None)
        if not worker.joined:
            return
        worker.joined = False
        group = self._cluster.group_of(worker)
        group.remove_worker(worker, now)
        if worker.leaving or self.leader_is_draining:
            self._warn_of_blocks_not_offloaded(group, worker)
        self._caches.stop_background_copies(group)
        self._transfers.fencing.on_worker_lost(group, worker, why, now)

    def tick(self, now: float) -> None:
        """Remove the workers that have timed out or left, and the drained or long-empty groups."""
        for worker in list(self._cluster.workers):
            if worker.heartbeat.expired(now):
                self._disconnect(worker, f"was silent for {worker.heartbeat.timeout_s:g} s", now)
            elif worker.leaving and self.is_idle(self._cluster.group_of(worker)):
                self.remove(worker, "has left", now)
                self._effects.append(Disconnect(worker, None))
        for group in list(self._cluster.groups.values()):
            group.reachability.expire_failures(now)
            if group.setting_aside and self.is_idle(group):
                self._finish_format_change(group, now)
            elif (
                not group.workers
                and now - group.last_worker_lost_at >= limits.PRESUMED_DEAD_AFTER_S
            ):
                self._remove_group(group)

    def forget(self, group: Group) -> None:
        """Remove a group that has gone for good, without waiting for it to time out."""
        if group.workers:
            raise InvalidRequest(
                f"group {group.name} still has workers, of ranks {sorted(group.workers)}. Stop them"
                " first"
            )
        self._remove_group(group)

    def is_idle(self, group: Group) -> bool:
        """Whether the group's workers could shut down without losing accepted work."""
        return self._transfers.is_idle(group) and not self._caches.is_offloading(group)

    def _check_pool_count(self, worker: WorkerSession, added: int) -> None:
        """Raise if the cluster's state would have too many pools, once this worker has more."""
        counts = {
            name: max((len(each.pools) for each in group.workers.values()), default=0)
            for name, group in self._cluster.groups.items()
        }
        name = worker.group_name
        counts[name] = max(counts.get(name, 0), len(worker.pools) + added)
        limits.POOLS.check(sum(counts.values()))

    def _find_or_add_group(self, worker: WorkerSession) -> Group:
        """Return the group that a worker names. Raise FormatMismatch if it may not join."""
        group = self._cluster.groups.get(worker.group_name)
        if group is None:
            return self._cluster.add_group(worker)
        try:
            group.check_same_model(worker)
        except FormatMismatch as error:
            if group.workers:
                raise format_changes.refuse_joining(worker, error) from None
            self._remove_group(group)  # All its workers have left, so another model gets the name.
            return self._cluster.add_group(worker)
        return group

    def _begin_format_change(self, group: Group, conflict: str, now: float) -> None:
        """Start to drain a group, so that all its blocks are on disk when they are set aside."""
        group.setting_aside = format_changes.name_of_format(group)
        group.refresh()
        changing = f"group {group.name} is changing its format"
        self._handoffs.stop_waiting(GroupNotReady(changing, group=group.name), group)
        self._caches.flush(group, now)
        message = f"{changing} for a new engine ({conflict}). Its disk blocks are set aside"
        self._effects.append(LogWarning(message, {"group": group.name}))

    def _finish_format_change(self, group: Group, now: float) -> None:
        """Forget a drained group. Its workers make a new one when they join with no format."""
        why = "is changing its format"
        for worker in list(group.workers.values()):
            error = WorkerLost(f"{worker} {why}", **{SET_ASIDE_AS: group.setting_aside})
            self._effects.append(Disconnect(worker, error))
            self.remove(worker, why, now)
        self._remove_group(group)

    def _merge_pools(self, group: Group, worker: WorkerSession, specs: list[PoolSpec]) -> None:
        for pool, conflicting in group.add_pools(worker, specs).items():
            self._transfers.dispatcher.clear_labels(group, pool, conflicting)
        for spec in specs:
            if spec.memory_id:
                self._transfers.fencing.on_memory_attached(spec.memory_id)

    def _restore_cache(self, group: Group, now: float) -> None:
        self._caches.restore(group, now)
        self._warn_of_empty_disks(group)

    def _disconnect(self, worker: WorkerSession, why: str, now: float) -> None:
        self._effects.append(Disconnect(worker, WorkerLost(f"{worker} {why}")))
        self.remove(worker, why, now)

    def _remove_group(self, group: Group) -> None:
        for rank in range(group.ranks):
            self._transfers.fencing.on_rank_replaced(group, rank, None)
        self._caches.remove(group)
        self._cluster.remove_group(group)

    def _warn_of_blocks_not_offloaded(self, group: Group, worker: WorkerSession) -> None:
        """Say what a shutdown has left in host memory only, when the group's first worker goes."""
        count = self._caches.count_not_offloaded(group)
        if not count:
            return
        if not worker.leaving:
            why = "The next leader writes them, if the workers are still running"
        elif self._caches.is_offloading(group):
            why = "The time ran out, so give the workers and the leader a longer --drain-timeout"
        else:
            why = "Their writes failed, the disk had no room for them, or their prefix was gone"
        message = f"{count:,} cached blocks of group {group.name} were left unwritten at shutdown"
        fields = {"group": group.name, "unwritten_blocks": count}
        self._effects.append(LogWarning(f"{message}. {why}", fields))

    def _warn_of_empty_disks(self, group: Group) -> None:
        """Warn if no disk block is valid only because some ranks have none, as when unmounted."""
        disk = group.pools.get("disk")
        if not (group.ready and disk and disk.unconfirmed and disk.unconfirmed.lacking_ranks):
            return
        if not disk.stamps.any():
            count, ranks = np.count_nonzero(disk.unconfirmed.stamps), disk.unconfirmed.lacking_ranks
            message = (
                f"group {group.name} had {count:,} blocks on disk, and ranks {ranks} have none of"
                " them. If a --disk-dir is not mounted, mount it and restart that worker: the"
                " blocks come back, unless they have been overwritten by then"
            )
            self._effects.append(LogWarning(message, {"group": group.name}))
