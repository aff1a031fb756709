"""Numbers an engine's ranks, and passes values between them at start-up.

The ranks of the first pipeline stage come first, in their tensor-parallel order. Each data-parallel
replica is an engine of its own, with its own ranks.
"""

from typing import TypeVar

import torch
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

T = TypeVar("T")


def own_rank() -> int:
    """Return this process's rank."""
    tp_group = get_tp_group()
    return int(get_pp_group().rank_in_group * tp_group.world_size + tp_group.rank_in_group)


def count() -> int:
    """Return the number of ranks in this engine."""
    return int(get_pp_group().world_size * get_tp_group().world_size)


def broadcast(value: T | None) -> T:
    """Return the value that rank 0 passes. All ranks must call this together."""
    result: T = get_pp_group().broadcast_object(get_tp_group().broadcast_object(value))
    return result


def gather_from_stages(value: T) -> list[T]:
    """Return the value that each pipeline stage passes. All ranks must call this together."""
    pp_group = get_pp_group()
    values = [value] * pp_group.world_size
    if pp_group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=pp_group.cpu_group)
    return values
