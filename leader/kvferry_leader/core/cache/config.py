"""The cache config, which every worker keeps so that a later leader can reopen the cache.

The protocol calls it `Charter`. It has:

- `spec`: what callers opened the cache with, such as the block size and the layer groups.
- `generation`: a number that is also written into each block's metadata. A reset draws a new one,
  so once every rank has the new config, older blocks are ignored even if a crash leaves them.
- `serial`: a count that rises with each reset. It tells which of two configs is the later.
- `stored_since` and the fields after it: when the cache or a tenant was reset; see resets.py.
"""

from typing import TypeAlias

from google.protobuf.message import DecodeError

from kvferry.errors import InvalidRequest, KvferryError, clone_error
from kvferry.types.format import Format, mismatch
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.requests import reject_unknown_fields
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.tiers import tier_pools
from kvferry_leader.core.cluster.group import Group

CacheConfig: TypeAlias = pb.Charter

_MAX_CONFIG_BYTES = 4096  # A disk pool's header holds no more.
# Only a reset can change these fields of a spec.
_FIXED_FIELDS = "block_tokens", "layer_groups", "reserved_host_blocks", "reserved_disk_blocks"


def complete_spec(
    given: pb.CacheSpec, format: Format, current: pb.CacheSpec | None = None
) -> pb.CacheSpec:
    """Check a spec, and fill in what it leaves out from the `current` one or from the defaults."""
    limits.LAYER_GROUPS.check(len(given.layer_groups))
    spec = pb.CacheSpec(
        block_tokens=format.block_tokens,
        reserved_host_blocks=0,
        reserved_disk_blocks=0,
        policy=pb.EVICTION_POLICY_LEARNED,
        spare_disk=False,
    )
    if current is not None:
        spec.MergeFrom(current)
        del spec.layer_groups[:]  # Each engine must state its own, so that a difference is seen.
    spec.MergeFrom(given)
    if not spec.block_tokens:
        raise InvalidRequest("give block_tokens, since the group's format does not")
    if format.block_tokens not in (0, spec.block_tokens):
        raise mismatch("block_tokens", format.block_tokens, spec.block_tokens)
    limits.BLOCK_TOKENS.check(spec.block_tokens)
    if not spec.layer_groups:
        spec.layer_groups.add(attention=pb.ATTENTION_FULL)
    for layer_group in spec.layer_groups:
        known = layer_group.attention and layer_group.attention in pb.Attention.values()
        is_window = layer_group.attention == pb.ATTENTION_SLIDING_WINDOW
        if not known or is_window != bool(layer_group.window_tokens):
            raise InvalidRequest(
                f"a layer group has attention {layer_group.attention} and window_tokens"
                f" {layer_group.window_tokens}. Give a known kind of attention, with window_tokens"
                " if and only if that is a sliding window"
            )
    if spec.policy not in pb.EvictionPolicy.values():
        known_policies = ", ".join(pb.EvictionPolicy.keys())
        raise InvalidRequest(
            f"there is no eviction policy {spec.policy}. Use one of {known_policies}"
        )
    return spec


def check_same_spec(current: pb.CacheSpec, given: pb.CacheSpec) -> None:
    """Raise FormatMismatch if `given` differs from the open cache in what only a reset changes."""
    for field in _FIXED_FIELDS:
        if getattr(current, field) != getattr(given, field):
            error = mismatch(field, _show_field(current, field), _show_field(given, field))
            raise clone_error(error, f"{error}; opening it with reset changes that, and empties it")


def reported_configs(group: Group) -> list[CacheConfig]:
    """Return the configs that the group's workers brought with them, as far as they can be used.

    A config with a field from a later version is ignored, since its blocks could be served wrongly.
    """
    configs = []
    for worker in group.workers.values():
        try:
            config = CacheConfig.FromString(worker.group_metadata[:_MAX_CONFIG_BYTES])
            reject_unknown_fields(config)
            config.spec.CopyFrom(complete_spec(config.spec, group.format))
        except (DecodeError, KvferryError):
            continue
        if config.generation:
            configs.append(config)
    return configs


def latest_config(configs: list[CacheConfig], group: Group) -> CacheConfig:
    """Choose the config of the last reset.

    Two caches that were opened apart, as when one was opened while the disk was not mounted, can
    have the same serial. The one with more blocks in the group's pools is then kept.
    """
    serial = max(config.serial for config in configs)
    by_generation: dict[int, CacheConfig] = {}
    for config in configs:
        if config.serial == serial:
            by_generation.setdefault(config.generation, config)
    if len(by_generation) == 1:
        return by_generation.popitem()[1]
    return max(by_generation.values(), key=lambda config: _count_blocks(group, config.generation))


def _count_blocks(group: Group, generation: int) -> int:
    count = 0
    for pool in tier_pools(group):
        metadata = pool.metadata.rows.view(block_metadata.FIELDS)[pool.stamps != 0]
        count += int((metadata["generation"] == generation).sum())
    return count


def _show_field(spec: pb.CacheSpec, field: str) -> str:
    if field != "layer_groups":
        return str(getattr(spec, field))
    names = {pb.ATTENTION_FULL: "full", pb.ATTENTION_RECURRENT: "recurrent"}
    return ", ".join(
        names.get(group.attention, f"sliding_window {group.window_tokens}")
        for group in spec.layer_groups
    )
