"""Implements SGLang's interface of a storage backend."""

import contextlib
import time
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, NoReturn

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool

from kvferry import Format, Unsupported
from kvferry_engine.logs import log
from kvferry_sglang import identity, ranks, startup
from kvferry_sglang.blocks import as_blocks
from kvferry_sglang.hits import lengths_with_whole_window
from kvferry_sglang.host_pools import HostPool, has_bytes
from kvferry_sglang.metrics import MetricSamples
from kvferry_sglang.pool_cache import PageNumbers, PoolCache
from kvferry_sglang.resets import PendingReset
from kvferry_sglang.settings import Settings

_KV = str(PoolName.KV)


class _AttachedPool(NamedTuple):
    """A host pool that is attached to the worker, and the object that copies its pages."""

    pool: HostPool
    cache: PoolCache


class _Direction(NamedTuple):
    """Reading or writing: the method of `PoolCache` that does it, and where its samples go."""

    copy: Callable[[PoolCache, Sequence[str], PageNumbers, float], int]
    record: Callable[[int, int, float], None]


class KvferryStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's storage backend. It owns a `PoolCache` for each host pool, and private daemons.

    SGLang's scheduler creates, clears and closes it. Three other threads call it, one each to look
    up, to read and to write. After the start, it never waits for another rank.
    """

    # A draft model's KV may be split by head even if the main model's is not.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _options: object = None) -> None:
        """Check the settings. Nothing is started until the host pools have been registered."""
        self._config = storage_config
        given = storage_config.extra_config or {}
        self._settings = Settings.read(given)
        # SGLang reads this key next. It selects the calls that work in place in the host pool.
        given.setdefault("interface_v1", 1)
        _refuse_unsupported(storage_config, given)
        self._samples = MetricSamples(storage_config.enable_storage_metrics)
        self._reading = _Direction(PoolCache.read, self._samples.on_read)
        self._writing = _Direction(PoolCache.write, self._samples.on_written)
        self._registered: dict[str, Any] = {}
        self._attached: dict[str, _AttachedPool] = {}
        self._agreement: startup.Agreement | None = None
        self._pending_reset: PendingReset | None = None
        self._has_new_weights = False
        self._cleanup = contextlib.ExitStack()

    # Start-up and shutdown

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Record the host pool of the main KV."""
        if isinstance(mem_pool_host, PageInterleaveHostPool):
            raise Unsupported(
                "kvferry does not support --enable-kv-cache-sharding. Start SGLang without it"
            )
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Record a host pool. Attach it now if start-up is over, as for a draft model's."""
        name = str(host_pool_name)
        if name not in self._registered:
            self._registered[name] = host_pool
            if self._agreement and has_bytes(host_pool):
                self._attach([HostPool(name, host_pool)], self._agreement)

    def on_host_pools_registered(self) -> None:
        """Agree with the other ranks, start any private daemons, and attach the host pools."""
        registered = [each for each in self._registered.items() if has_bytes(each[1])]
        try:
            pools = ranks.run_together(lambda: [HostPool(*each) for each in registered])
            agreement = startup.agree(self._settings, self._config, pools, self._cleanup)
            ranks.run_together(lambda: self._attach(pools, agreement))
        except BaseException:
            self.close()
            raise
        self._pending_reset = PendingReset(self._attached[pools[0].name].cache)
        self._agreement = agreement
        # SGLang has only tensor rank 0 write what all ranks have in common. Ranks on another
        # machine have another worker, so one of them must write it too.
        is_first = agreement.is_first_of_its_stage
        self.requires_rank_local_backup = is_first and not self._config.is_storage_writer

    def close(self) -> None:
        """Detach the host pools, and stop any private daemons."""
        self._attached, self._pending_reset = {}, None
        self._cleanup.close()

    # Lookups

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Return how many leading pages of the main KV are cached."""
        deadline = self._deadline_if_usable()
        if not (deadline and _KV in self._attached):
            return 0
        return self._attached[_KV].cache.count_hit_pages(keys, deadline)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Sequence[Any] | None = None, extra_info: Any = None
    ) -> PoolTransferResult:
        """Return the lengths of the prefixes that the main KV and these pools can all restore."""
        transfers, deadline = pool_transfers or (), self._deadline_if_usable()
        if not deadline or not (transfers or _KV in self._attached):
            return PoolTransferResult(0, {}, [])
        if _KV in self._attached:
            keys = keys[: self._attached[_KV].cache.count_hit_pages(keys, deadline)]
        restorable, longest = set(range(1, len(keys) + 1)), {_KV: len(keys)}
        for transfer in transfers:
            lengths = self._restorable_lengths(transfer, keys, deadline)
            longest[transfer.name] = max(lengths, default=0)
            restorable &= lengths
        return PoolTransferResult(max(restorable, default=0), longest, sorted(restorable))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    # Reads and writes

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Read pages of the main KV into its host pool. Return whether each has arrived whole."""
        return self._copy(self._reading, _KV, keys, host_indices, self._deadline_if_usable())

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        """Read pages into other host pools."""
        return self._copy_each(self._reading, transfers)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Write pages of the main KV from its host pool. Return whether each is cached now."""
        results = self._copy(self._writing, _KV, keys, host_indices, self._deadline_if_usable())
        if any(results) and extra_info and extra_info.prefix_keys:
            for attached in self._attached.values():
                attached.cache.refresh([*extra_info.prefix_keys, *keys])
        return results

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        """Write pages from other host pools."""
        return self._copy_each(self._writing, transfers)

    def _refuse_copy(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("kvferry copies pages only in place, through the v1 and v2 calls")

    # SGLang requires these, but does not call them.
    get = set = batch_get = batch_set = _refuse_copy

    # The rest of the interface

    def clear(self) -> None:
        """Reset the group's cache. If kvferry is down, that is done before its next use."""
        if self._pending_reset and not self._pending_reset.request():
            log.warning(
                "kvferry's cache is not reset yet. This engine does without it, and keeps trying"
                " for as long as it runs"
            )

    def get_stats(self) -> Any:
        """Return the samples for SGLang's histograms since the last call."""
        return self._samples.take()

    # Private methods

    def _attach(self, pools: Sequence[HostPool], agreement: startup.Agreement) -> None:
        """Attach each pool, with a client of its own and a salt that keeps its pages apart."""
        config, block_bytes = self._config, agreement.block_bytes
        format = Format(
            model_id=agreement.identity,
            block_tokens=self._registered[_KV].page_size,
            order=f"SGLang pages in blocks of {block_bytes} bytes",
        )
        for pool in pools:
            blocks = as_blocks(pool.segments, pool.page_count, block_bytes)
            heads = "all heads" if pool.is_replicated(config) else (config.tp_rank, config.tp_size)
            salt = repr((agreement.identity, pool.layout, heads, config.pp_rank, config.pp_size))
            client = self._cleanup.enter_context(self._settings.connect(agreement.private_leader))
            blocks_per_page = len(blocks[0]) // pool.page_count
            cache = PoolCache(client, self._settings.group, blocks, blocks_per_page, format, salt)
            self._cleanup.callback(cache.close)
            # The other threads may be iterating over the old dictionary.
            self._attached = self._attached | {pool.name: _AttachedPool(pool, cache)}

    def _deadline_if_usable(self) -> float | None:
        """Return a new call's deadline, or None if the weights are new or a reset is pending."""
        if not self._has_new_weights and identity.weights_were_updated():
            self._has_new_weights = True
            log.warning("SGLang has new weights, so it does without kvferry until it is restarted")
        is_usable = self._pending_reset and self._pending_reset.poll() and not self._has_new_weights
        return time.monotonic() + self._settings.timeout if is_usable else None

    def _restorable_lengths(self, transfer: Any, keys: list[str], deadline: float) -> Set[int]:
        """Return each length in pages at which the transfer's pool has all that a hit needs."""
        cache = self._attached[transfer.name].cache
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return {*range(1, cache.count_hit_pages(keys, deadline) + 1)}
        if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
            window_pages = len(transfer.keys or ()) or 1
            return lengths_with_whole_window(cache.find_each(keys, deadline), window_pages)
        raise Unsupported(
            f"SGLang's host pool {transfer.name} has the hit policy {transfer.hit_policy}, which"
            " kvferry does not know. Upgrade kvferry, or serve this model without it"
        )

    def _copy_each(self, direction: _Direction, transfers: Sequence[Any]) -> dict[str, list[bool]]:
        """Run transfers under one deadline. One pool may have several, whose results are joined."""
        deadline = self._deadline_if_usable()
        results: dict[str, list[bool]] = {}
        for each in transfers:
            copied = self._copy(direction, each.name, each.keys or [], each.host_indices, deadline)
            results.setdefault(each.name, []).extend(copied)
        return results

    def _copy(
        self, direction: _Direction, name: str, keys: list[str], slots: Any, deadline: float | None
    ) -> list[bool]:
        """Read or write pages of one host pool, and return whether each was copied whole."""
        if not (deadline and keys and has_bytes(self._registered[name])):
            return [bool(deadline)] * len(keys)
        (pool, cache), started = self._attached[name], time.monotonic()
        count = direction.copy(cache, keys, pool.page_numbers(slots, len(keys)), deadline)
        direction.record(count, count * pool.page_bytes, time.monotonic() - started)
        return [index < count for index in range(len(keys))]


def _refuse_unsupported(config: Any, given: dict[str, Any]) -> None:
    """Raise Unsupported, naming each setting that the backend cannot serve correctly."""
    in_use = {
        '"interface_v1": 0': not given["interface_v1"],
        "context parallelism (--attn-cp-size)": config.attn_cp_size > 1,
        "decode context parallelism (--dcp-size)": config.dcp_size > 1,
        '"tp_lcm_size"': config.tp_lcm_size,
        "--hicache-storage-key-scheme unified": config.unified_suffixes
        or config.unified_pool_plans,
    }
    if refused := [name for name, is_used in in_use.items() if is_used]:
        raise Unsupported(f"kvferry does not support {', '.join(refused)}. Start SGLang without it")
