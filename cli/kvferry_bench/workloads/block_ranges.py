"""Divides each pool's block ids, so that the demo and the workloads can run at the same time.

0                       1/2                at most 3/4               capacity
| `kvferry demo`         | transfer workload | cache (host and disk pools) |
|                        |                   | scratch (device pool)       |
"""

from kvferry import GroupState, UnknownPool

_MIN_POOL_BLOCKS = 8
_MAX_TRANSFER_WORKLOAD_BLOCKS = 32


def half_capacity(group: GroupState, pool: str) -> int:
    """Return half of a pool's capacity in blocks. The ids below that number are the demo's."""
    if pool not in group.pools or group.pools[pool].capacity < _MIN_POOL_BLOCKS:
        raise UnknownPool(
            f"group {group.name} needs a {pool} pool of {_MIN_POOL_BLOCKS} blocks or more."
            f" Start its workers with a larger --{pool}-size"
        )
    return group.pools[pool].capacity // 2


def transfer_workload_ids(group: GroupState, pool: str) -> range:
    """Return the ids that the transfer workload owns. They never reach the pool's last quarter."""
    half = half_capacity(group, pool)
    return range(half, half + min(half // 2, _MAX_TRANSFER_WORKLOAD_BLOCKS))


def scratch_ids(group: GroupState) -> range:
    """Return the rest of the device pool, for workloads that keep nothing there between rounds."""
    return range(transfer_workload_ids(group, "device").stop, group.pools["device"].capacity)
