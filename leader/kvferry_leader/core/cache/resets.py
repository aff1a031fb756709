"""Records resets in the cache config, so that older blocks do not come back from other sources.

A reset empties a group's own tiers, but other groups and the object store still have the blocks.
So the group takes a block from them only if it was stored after the reset. Two leaders' stamps
cannot be compared, so "after" is a list with the first stamp that counts in each leader's epoch.

All tenants that have been reset share one such list, which starts at the last of their resets. That
keeps the config small, and costs a tenant that was reset earlier some remote hits once more.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvferry.types.tenants import may_belong_to
from kvferry.v1.cache_pb2 import LeaderTime
from kvferry.validation import limits
from kvferry_leader.core.cache.block_metadata import Metadata, stored_since
from kvferry_leader.core.cache.config import CacheConfig

# After a reset, a remote block is a hit only if it was stored under one of this many last leaders.
_MAX_EPOCHS_SINCE_RESET = 32


class Resets:
    """Decides which blocks from other sources a cache may take, given its resets.

    It is a snapshot of one cache config, and is false if that records no reset.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._since = {time.epoch: time.stamp for time in config.stored_since}
        self._tenants = config.reset_tenants[:]
        self._tenants_since = {time.epoch: time.stamp for time in config.tenants_stored_since}

    def __bool__(self) -> bool:
        return bool(self._since or self._tenants)

    def allow(self, metadata: Metadata) -> NDArray[np.bool_]:
        """Return which of these full blocks were stored after every reset that concerns them."""
        allowed = np.ones(len(metadata), bool)
        if self._since:
            allowed &= stored_since(metadata, self._since)
        if self._tenants:
            is_later = stored_since(metadata, self._tenants_since)
            allowed &= is_later | ~may_belong_to(metadata, *self._tenants)
        return allowed


def record_reset(config: CacheConfig, time: LeaderTime, tenant: int = 0) -> None:
    """Record a reset of one tenant's blocks, or of all if `tenant` is zero."""
    tenants = sorted({*config.reset_tenants, tenant})
    del config.reset_tenants[:], config.tenants_stored_since[:]
    if tenant and len(tenants) <= limits.RESET_TENANTS:
        config.reset_tenants.extend(tenants)
        config.tenants_stored_since.append(time)
    else:
        del config.stored_since[:]
        config.stored_since.append(time)


def record_leader(config: CacheConfig, epoch: int, current_time: Callable[[], LeaderTime]) -> None:
    """Record that this leader's stores are later than the resets of earlier leaders."""
    for times in (config.stored_since, config.tenants_stored_since):
        if times and all(time.epoch != epoch for time in times):
            times.append(current_time())
            del times[:-_MAX_EPOCHS_SINCE_RESET]
