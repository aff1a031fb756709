"""Who has which blocks: the demo the lower half of each pool, and the load the upper."""

from kvferry import GroupState, UnknownPool

_BLOCKS_PER_POOL = 32


def half_of(group: GroupState, pool: str) -> int:
    if pool not in group.pools or group.pools[pool].capacity < 8:
        raise UnknownPool(f"group {group.name} needs a {pool} pool of eight blocks or more")
    return group.pools[pool].capacity // 2


def ids_for_load(group: GroupState, pool: str) -> range:
    """They start at the middle, and end by the last quarter, which is left for a cache."""
    half = half_of(group, pool)
    return range(half, half + min(half // 2, _BLOCKS_PER_POOL))


def scratch_ids(group: GroupState) -> range:
    """The rest of the device pool, for workloads that keep nothing there between rounds."""
    return range(ids_for_load(group, "device").stop, group.pools["device"].capacity)
