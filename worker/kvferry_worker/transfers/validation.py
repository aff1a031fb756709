"""Checks a copy command against this worker's own pools, rather than trusting the leader."""

import time
from collections.abc import Mapping

import numpy as np

from kvferry.errors import PoolDetached
from kvferry.v1.worker_pb2 import Copy, LocalBlocks
from kvferry.validation.ids import ID, Ids
from kvferry.validation.requests import check_counts, check_range, warn_if_empty
from kvferry_worker.backends.interface import CopySpec, LeaderChannel
from kvferry_worker.memory.pools import Pool, PoolBlocks


def check_copy(command: Copy, pools: Mapping[str, Pool], leader: LeaderChannel) -> CopySpec | None:
    """Return the copy that `command` describes, or None if it is empty. Change no block.

    Raise a KvferryError if a pool or a block does not exist, if the two sides differ in length, or
    if a source does not have the stamp that the leader expects.
    """
    if command.HasField("removal"):
        return _check_removal(command, pools)
    named_source = command.source if command.HasField("source") else None
    named_target = command.target if command.HasField("target") else None
    # A side that is outside this worker has no ids, so the other side's stand in for them.
    source_ids = np.frombuffer((named_source or command.target).ids, ID)
    target_ids = np.frombuffer((named_target or command.source).ids, ID)
    check_counts(len(source_ids), len(target_ids))
    if warn_if_empty(len(source_ids)):
        return None
    source = _find_blocks(named_source, source_ids, pools) if named_source else None
    target = _find_blocks(named_target, target_ids, pools) if named_target else None
    if source:
        source.pool.check_stamps(source.ids, command.source_stamps)
    either = source or target
    assert either is not None
    deadline = time.monotonic() + command.timeout_s
    copy = CopySpec(command.stamp, source, target, either.total_bytes, command.priority, deadline)
    if command.HasField("ticket"):
        copy.ticket = command.ticket
    elif command.HasField("upload"):
        copy.objects = command.upload
    elif command.HasField("download"):
        copy.objects = command.download
    elif source is None or target is None:
        copy.leader = leader
    return copy


def _check_removal(command: Copy, pools: Mapping[str, Pool]) -> CopySpec:
    target = None
    if command.HasField("target"):
        ids = np.frombuffer(command.target.ids, ID)
        if pool := pools.get(command.target.pool):
            ids = ids[ids < pool.capacity]  # Other ranks' pools may be larger.
            command.target.ids = ids.tobytes()  # The leader gets this back if the copy is stuck.
        target = _find_blocks(command.target, ids, pools)
    deadline, size = time.monotonic() + command.timeout_s, target.total_bytes if target else 0
    return CopySpec(
        command.stamp, None, target, size, command.priority, deadline, removal=command.removal
    )


def _find_blocks(named: LocalBlocks, ids: Ids, pools: Mapping[str, Pool]) -> PoolBlocks:
    pool = pools.get(named.pool)
    if pool is None:
        # The leader names only pools that it was told of, so this one has been detached since.
        raise PoolDetached(f"pool {named.pool} has been detached")
    check_range(ids, pool.name, pool.capacity)
    return PoolBlocks(pool, ids)
