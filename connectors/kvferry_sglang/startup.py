"""Makes the decisions that all ranks must share, when SGLang creates their backends.

This is the only time at which a rank waits for others. SGLang's own start of a backend does so too.
"""

import contextlib
import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed.parallel_state import get_world_group

from kvferry import KvferryError, Unsupported
from kvferry_engine.private_daemons import start_private_leader, start_private_worker
from kvferry_engine.settings import PrivateLeader
from kvferry_sglang.blocks import PageSize, choose_block_bytes, page_size
from kvferry_sglang.host_pools import HostPool
from kvferry_sglang.identity import compute_identity, is_in_engine
from kvferry_sglang.settings import Settings

T = TypeVar("T")

# A draft model's pool is registered only later, and its pages may be as small as one layer's.
# Blocks of this share of a page keep the padding of those within bounds.
_MAX_SHARE_OF_PAGE_WITH_DRAFT = 1 / 8


@dataclass(frozen=True)
class Agreement:
    """What a rank knows once all have met."""

    identity: str
    block_bytes: int
    private_leader: PrivateLeader | None
    # No earlier rank on this machine has the same pipeline stage and data-parallel replica.
    is_first_of_its_stage: bool


@dataclass(frozen=True)
class _Rank:
    """What one rank tells the others about itself."""

    machine: tuple[str, int]
    stage: tuple[int, int]
    page_sizes: list[PageSize]
    pool_bytes: int
    identity: str  # Only rank 0 computes it.


def agree(
    settings: Settings, config: Any, pools: Sequence[HostPool], cleanup: contextlib.ExitStack
) -> Agreement:
    """Meet the other ranks. The first on each machine starts any private daemons, for `cleanup`."""
    own = int(get_world_group().rank_in_group) if _has_other_ranks() else 0
    ranks = _gather(lambda: _describe_rank(settings, config, pools, is_first=own == 0))
    neighbours = [index for index, rank in enumerate(ranks) if rank.machine == ranks[own].machine]
    private_leader = None
    if not settings.leader:
        pool_bytes = sum(ranks[index].pool_bytes for index in neighbours)
        leaders = _gather(
            lambda: _start_daemons(settings, pool_bytes, cleanup) if own == neighbours[0] else None
        )
        private_leader = leaders[neighbours[0]]
    pages = {size for rank in ranks for size in rank.page_sizes}
    has_draft = is_in_engine() and runtime_context.get_spec().speculative_algorithm
    share = _MAX_SHARE_OF_PAGE_WITH_DRAFT if has_draft else math.inf
    block_bytes = choose_block_bytes(pages, at_most=share * ranks[0].page_sizes[0].bytes)
    same_stage = [index for index in neighbours if ranks[index].stage == ranks[own].stage]
    return Agreement(ranks[0].identity, block_bytes, private_leader, own == same_stage[0])


def _describe_rank(
    settings: Settings, config: Any, pools: Sequence[HostPool], is_first: bool
) -> _Rank:
    sizes = [page_size(pool.spans) for pool in pools]
    written = (pool for pool in pools if config.tp_rank == 0 or not pool.is_replicated(config))
    return _Rank(
        (socket.gethostname(), runtime_context.get_parallel().node_rank if is_in_engine() else 0),
        (config.pp_rank, config.dp_rank),
        sizes,
        sum(pool.page_count * pool.page_bytes for pool in written),
        compute_identity(settings, config.model_name or "") if is_first else "",
    )


def _start_daemons(
    settings: Settings, pool_bytes: int, cleanup: contextlib.ExitStack
) -> PrivateLeader:
    leader_daemon, leader = start_private_leader()
    cleanup.callback(leader_daemon.close)
    # With --dp-size, each replica is an engine of its own, with daemons of its own.
    replica, replicas = 0, 1
    if is_in_engine():
        parallel = runtime_context.get_parallel()
        replica, replicas = parallel.dp_rank or 0, parallel.dp_size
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


def _has_other_ranks() -> bool:
    return (
        is_in_engine() and torch.distributed.is_initialized() and get_world_group().world_size > 1
    )


def _gather(compute: Callable[[], T]) -> list[T]:
    """Return what `compute` gives in each rank. If it raises in any, it raises in all."""
    if not _has_other_ranks():
        return [compute()]
    outcome: tuple[T | None, str]
    try:
        outcome = compute(), ""
    except (KvferryError, OSError) as error:
        outcome = None, str(error)
    world = get_world_group()
    outcomes: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(outcomes, outcome, group=world.cpu_group)
    for rank, (_, problem) in enumerate(outcomes):
        if problem:
            raise Unsupported(f"in rank {rank}: {problem}")
    return [value for value, _ in outcomes]
