"""Decides when a group gives up the format that it took from an engine, for another engine's.

Before an engine with an identity attaches, its worker asks whether the engine's format fits. If it
does not, the group changes in these steps, while the engine keeps asking:

1. The engine waits while any engine is attached, and for one heartbeat timeout after that. So an
   engine that only fences its worker, or whose worker restarts, keeps its group.
2. The group drains as it would for a shutdown, and offloads its cache to disk.
3. The leader forgets the group, and ends its workers' streams with `SET_ASIDE_AS`.
4. Each worker sets its disk blocks aside, and joins again with no format.
5. Once all ranks are back, the engine fits. A worker that has blocks of its format set aside brings
   those back first.

A rank that misses step 3 comes back with the old format, and the group starts again at step 1. No
engine attaches to a rank without a format until all ranks are there, so the others are still free
to change. A rank whose format contradicts its group's is sent to step 4 when it joins.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

from google.protobuf.message import DecodeError

from kvferry.errors import FormatMismatch, KvferryError, clone_error
from kvferry.protocol.upgrades import SET_ASIDE_AS
from kvferry.types.format import (
    Format,
    check_same_format,
    decode_format,
    encode_format,
    merge_formats,
    mismatch,
    without_model_id,
)
from kvferry.v1.cache_pb2 import Attention, CacheSpec, LayerGroup
from kvferry.v1.worker_pb2 import FormatRequest, PoolSpec, Verdict
from kvferry.validation import limits
from kvferry.validation.ids import Stamps
from kvferry_leader.core.cache.config import CacheConfig
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession


def find_conflict(group: Group, worker: WorkerSession, request: FormatRequest) -> str | None:
    """Return why the group must change its format for this engine, or None if the engine fits.

    Raise FormatMismatch if the engine does not fit and the group may not change.
    """
    limits.LAYER_GROUPS.check(len(request.layer_groups))
    if group.setting_aside or not worker.block_bytes:
        group.check_ready()
    format = without_model_id(decode_format(request.format))
    may_change = all("format" in each.from_engines for each in group.workers.values())
    try:
        if may_change and any(each.block_bytes for each in group.workers.values()):
            check_same_format(without_model_id(group.format), format)
        merge_formats(group.format, format)
        if worker.block_bytes not in (0, request.block_bytes):
            raise mismatch("block_bytes", worker.block_bytes, request.block_bytes)
        _check_same_layer_groups(group, request.layer_groups)
        block_tokens = _spec_of(group).block_tokens
        if block_tokens and format.block_tokens not in (0, block_tokens):
            raise mismatch("block_tokens", block_tokens, format.block_tokens)
    except FormatMismatch as error:
        if not may_change:
            raise
        stamps = {name: pool.stamps for name, pool in group.pools.items()}
        if _has_blocks_written_by_id(stamps, _spec_of(group)):
            message = (
                f"{error}, and group {group.name} has blocks that are not a cache's, so it keeps"
                " its format. Use another group for this engine"
            )
            raise clone_error(error, message) from None
        return str(error)
    return None


def check_may_change(group: Group, conflict: str, now: float, delay_s: float) -> None:
    """Raise unless the group may give up its format now. The error says what to wait for."""
    if _attached_pools(group.workers.values()):
        message = f"an engine of another format is attached to group {group.name} ({conflict})"
        raise FormatMismatch(message, waiting="engines")
    group.check_ready()
    if now < group.format_in_use_at + delay_s:
        message = f"group {group.name} keeps its format for {delay_s:g} s after use ({conflict})"
        raise FormatMismatch(message, waiting="delay")


def accept(group: Group, request: FormatRequest) -> Verdict:
    """Return the answer to an engine that fits the group."""
    verdict = Verdict(format_name=_format_name(decode_format(request.format), request.layer_groups))
    in_use = (pool.attached or pool.stamps.any() for pool in group.pools.values())
    if group.format.model_id or any(in_use):
        verdict.model_id = group.format.model_id
    return verdict


def check_new_pools(group: Group, specs: Iterable[PoolSpec]) -> None:
    """Raise if the group has begun to change, or has taken other layer groups, since `accept`."""
    if group.setting_aside:
        group.check_ready()
    for spec in specs:
        _check_same_layer_groups(group, spec.layer_groups)


def name_of_format(group: Group) -> str:
    """Return the name under which the group's workers set its present blocks aside."""
    return _format_name(group.format, _spec_of(group).layer_groups)


def refuse_joining(worker: WorkerSession, error: FormatMismatch) -> KvferryError:
    """Return the error for a joining worker whose format contradicts its group's.

    If the worker may give up its format, the error tells it to set its blocks aside.
    """
    field, spec = error.metadata["field"], _read_spec(worker.group_metadata)
    stamps = {name: labels.stamps for name, labels in worker.labels.items()}
    if (
        field in ("ranks", "sharing_domain")
        or "format" not in worker.from_engines
        or (field == "model_id" and "model_id" not in worker.from_engines)
        or not worker.block_bytes
        or _attached_pools([worker])
        or _has_blocks_written_by_id(stamps, spec)
    ):
        return clone_error(error)
    name = _format_name(worker.format, spec.layer_groups)
    return clone_error(error, "", **{SET_ASIDE_AS: name})


def _format_name(format: Format, layer_groups: Sequence[LayerGroup]) -> str:
    """Name a format. With no layer groups, the result is a prefix of the name with any."""
    parts = [encode_format(without_model_id(format)).SerializeToString()]
    if layer_groups:
        parts.append(CacheSpec(layer_groups=layer_groups).SerializeToString())
    return "".join(blake2b(part, digest_size=8).hexdigest() for part in parts)


def _attached_pools(workers: Iterable[WorkerSession]) -> list[PoolSpec]:
    return [spec for worker in workers for spec in worker.pools.values() if spec.memory_id]


def _check_same_layer_groups(group: Group, wanted: Sequence[LayerGroup]) -> None:
    """Raise FormatMismatch if the cache, or an attached engine, has other layer groups."""
    stated = (spec.layer_groups for spec in _attached_pools(group.workers.values()))
    for present in (_spec_of(group).layer_groups, *stated):
        if present and wanted and list(present) != list(wanted):
            raise mismatch(
                "layer_groups", _describe_layer_groups(present), _describe_layer_groups(wanted)
            )


def _describe_layer_groups(layer_groups: Sequence[LayerGroup]) -> str:
    names = {number: name.removeprefix("ATTENTION_").lower() for name, number in Attention.items()}
    kinds = (f"{names.get(each.attention)} {each.window_tokens or ''}" for each in layer_groups)
    return ", ".join(kind.strip() for kind in kinds)


def _has_blocks_written_by_id(stamps_by_pool: Mapping[str, Stamps], spec: CacheSpec) -> bool:
    """Whether a caller keeps blocks outside the cache, which nobody can compute again."""
    reserved = {"host": spec.reserved_host_blocks, "disk": spec.reserved_disk_blocks}
    ends = reserved if spec.layer_groups else {}
    return any(stamps[: ends.get(name)].any() for name, stamps in stamps_by_pool.items())


def _spec_of(group: Group) -> CacheSpec:
    """Return the spec of the group's cache. Until the group is ready, only its workers have it."""
    reported = (worker.group_metadata for worker in group.workers.values())
    return _read_spec(group.metadata or next(filter(None, reported), b""))


def _read_spec(group_metadata: bytes) -> CacheSpec:
    """Return the cache's spec, which is empty if there is no cache."""
    try:
        return CacheConfig.FromString(group_metadata).spec
    except DecodeError:
        return CacheSpec()
