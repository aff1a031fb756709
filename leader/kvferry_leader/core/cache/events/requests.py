"""Checks the tokens in a store or a lookup, and turns them into arrays. It changes no state."""

from collections.abc import Sequence

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.types.prompt import KEY_BYTES
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.ids import ID
from kvferry_leader.core.cache.events.values import Namespace, TokenPage
from kvferry_leader.core.cache.index.hit_rules import HitRules

_NO_PARENT = bytes(KEY_BYTES)


def read_tokens(calls: Sequence[pb.Store | pb.Lookup], rules: HitRules) -> TokenPage | None:
    """Return the tokens of one call or of merged calls, or None if they have none."""
    namespaces: list[Namespace] = []
    parts = []
    for call in calls:
        if call.HasField("tokens"):
            namespace = Namespace(call.tokens.cache_salt, call.tokens.lora_name)
            for name in namespace:
                limits.ROUTER_NAME_BYTES.check(len(name.encode()))
            parts.append(_read_blocks(call, rules.block_tokens))
            namespaces += [namespace] * (len(parts[-1][0]) // KEY_BYTES)
    if not namespaces:
        return None
    return decode_page(namespaces, *map(b"".join, zip(*parts, strict=True)))


def decode_page(namespaces: list[Namespace], keys: bytes, parents: bytes, ids: bytes) -> TokenPage:
    """Return a page of one or more blocks, whose arrays are views of these bytes."""
    return TokenPage(
        namespaces,
        np.frombuffer(keys, "<u8").reshape(len(namespaces), 2),
        np.frombuffer(parents, "<u8").reshape(len(namespaces), 2),
        np.frombuffer(ids, ID).reshape(len(namespaces), -1),
    )


def _read_blocks(call: pb.Store | pb.Lookup, block_tokens: int) -> tuple[bytes, bytes, bytes]:
    """Return the keys, the parents' keys and the token ids of the blocks that have tokens."""
    keys, ids, first = call.keys, call.tokens.ids, call.tokens.first_block
    limits.TOKENS_PER_CACHE_CALL.check(len(ids) // ID.itemsize)
    count, rest = divmod(len(ids), block_tokens * ID.itemsize)
    if rest:
        raise InvalidRequest(
            f"a block's token ids have {block_tokens * ID.itemsize} bytes, and {len(ids)} is no"
            " multiple of that. Send the tokens of full blocks only"
        )
    first_key, full_keys = 0, len(keys) // KEY_BYTES
    if isinstance(call, pb.Store):
        first_key, full_keys = call.first_block, full_keys - bool(call.tail_tokens)
    if max(first - 1, 0) < first_key or first + count > first_key + full_keys:
        raise InvalidRequest(
            f"the call has tokens for {count} blocks from position {first}, and keys for"
            f" {full_keys} full blocks from position {first_key}. Give those blocks' keys, and the"
            " key before them"
        )
    start, length = (first - first_key) * KEY_BYTES, count * KEY_BYTES
    parents = (_NO_PARENT + keys)[start : start + length]
    return keys[start : start + length], parents, ids
