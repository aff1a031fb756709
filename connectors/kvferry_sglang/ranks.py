"""Exchanges values between an engine's ranks. Each function must be called by all ranks at once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.distributed.parallel_state import get_world_group

from kvferry import Unsupported
from kvferry_sglang.identity import is_in_engine

T = TypeVar("T")


def own_rank() -> int:
    """Return this process's rank among all of the engine's."""
    return int(get_world_group().rank_in_group) if _has_other_ranks() else 0


def gather(value: T) -> list[T]:
    """Return each rank's value."""
    if not _has_other_ranks():
        return [value]
    world = get_world_group()
    values: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values


def run_together(step: Callable[[], T]) -> T:
    """Return what `step` gives in this rank. If it raises in any rank, raise in all.

    Otherwise the other ranks would wait for ever in their next collective call.
    """
    try:
        result = step()
    except Exception as error:
        gather(repr(error))
        raise
    for rank, problem in enumerate(gather("")):
        if problem:
            raise Unsupported(f"kvferry could not start in rank {rank}: {problem}")
    return result


def _has_other_ranks() -> bool:
    return (
        is_in_engine() and torch.distributed.is_initialized() and get_world_group().world_size > 1
    )
