"""Makes the decisions that all ranks must share, when SGLang creates their backends.

This is the only time at which a rank waits for others. SGLang's own start of a backend does so too.
"""

import contextlib
import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sglang.srt import runtime_context

from kvferry_engine.private_daemons import start_private_leader, start_private_worker
from kvferry_engine.settings import PrivateLeader
from kvferry_sglang import ranks
from kvferry_sglang.blocks import PageSize, choose_block_bytes, page_size
from kvferry_sglang.host_pools import HostPool
from kvferry_sglang.identity import compute_identity, is_in_engine, join_identities
from kvferry_sglang.settings import Settings

# A draft model's pool is registered only later, and its pages may be as small as one layer's.
# Blocks of this share of a page keep the padding of those within bounds.
_MAX_SHARE_OF_PAGE_WITH_DRAFT = 1 / 8


@dataclass(frozen=True)
class Agreement:
    """The outcome of start-up, as one rank needs it to attach its host pools."""

    identity: str
    block_bytes: int
    private_leader: PrivateLeader | None
    # No earlier rank on this machine has the same pipeline stage and data-parallel replica.
    is_first_of_its_stage: bool


@dataclass(frozen=True)
class _RankInfo:
    """What one rank tells the others about itself."""

    machine: tuple[str, int]
    stage: tuple[int, int]
    page_sizes: list[PageSize]
    pool_bytes: int


@dataclass(frozen=True)
class _MachineInfo:
    """What the first rank on a machine has found and started there."""

    identity: str
    private_leader: PrivateLeader | None


def agree(
    settings: Settings, config: Any, pools: Sequence[HostPool], cleanup: contextlib.ExitStack
) -> Agreement:
    """Agree on the identity and the size of a block. All ranks must call this together.

    The first rank on each machine starts any private daemons, and `cleanup` stops them.
    """
    own, everyone = ranks.own_rank(), ranks.gather(_describe_rank(config, pools))
    neighbours = [n for n, rank in enumerate(everyone) if rank.machine == everyone[own].machine]

    def start_machine() -> _MachineInfo | None:
        if own != neighbours[0]:
            return None
        identity = compute_identity(settings, config.model_name or "")
        pool_bytes = sum(everyone[rank].pool_bytes for rank in neighbours)
        leader = None if settings.leader else _start_daemons(settings, pool_bytes, cleanup)
        return _MachineInfo(identity, leader)

    gathered = ranks.gather(ranks.run_together(start_machine))
    machines = {rank: machine for rank, machine in enumerate(gathered) if machine}
    same_stage = [rank for rank in neighbours if everyone[rank].stage == everyone[own].stage]
    return Agreement(
        join_identities([machine.identity for machine in machines.values()]),
        _choose_block_bytes(everyone),
        machines[neighbours[0]].private_leader,
        is_first_of_its_stage=own == same_stage[0],
    )


def _describe_rank(config: Any, pools: Sequence[HostPool]) -> _RankInfo:
    written = (pool for pool in pools if config.tp_rank == 0 or not pool.is_replicated(config))
    return _RankInfo(
        (socket.gethostname(), runtime_context.get_parallel().node_rank if is_in_engine() else 0),
        (config.pp_rank, config.dp_rank),
        [page_size(pool.segments) for pool in pools],
        sum(pool.page_count * pool.page_bytes for pool in written),
    )


def _choose_block_bytes(everyone: Sequence[_RankInfo]) -> int:
    pages = {size for rank in everyone for size in rank.page_sizes}
    has_draft = is_in_engine() and runtime_context.get_spec().speculative_algorithm
    share = _MAX_SHARE_OF_PAGE_WITH_DRAFT if has_draft else math.inf
    return choose_block_bytes(pages, at_most=share * everyone[0].page_sizes[0].bytes)


def _start_daemons(
    settings: Settings, pool_bytes: int, cleanup: contextlib.ExitStack
) -> PrivateLeader:
    """Start this machine's private leader and its one worker, and return how to reach them."""
    # With --dp-size, each replica is an engine of its own, with daemons of its own.
    replica, replicas = 0, 1
    if is_in_engine():
        parallel = runtime_context.get_parallel()
        replica, replicas = parallel.dp_rank or 0, parallel.dp_size
    leader_daemon, leader = start_private_leader(settings, replica)
    cleanup.callback(leader_daemon.close)
    worker = start_private_worker(
        leader,
        settings,
        rank=0,
        ranks=1,
        replica=replica,
        engine_cache_bytes=pool_bytes,
        local_replicas=replicas,
    )
    cleanup.callback(worker.close)
    return leader
