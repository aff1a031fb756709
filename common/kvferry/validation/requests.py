"""The checks on a request that need no cluster state. Client, leader and worker share them."""

import logging
import math
import re
import time

from google.protobuf.message import Message

from kvferry.errors import (
    BlockOutOfRange,
    CountMismatch,
    DuplicateTarget,
    InvalidRequest,
    OverlappingBlocks,
    Unsupported,
)
from kvferry.validation import limits
from kvferry.validation.arguments import check_int, check_seconds
from kvferry.validation.ids import Ids, Index, find_common, find_repeat, highest

log = logging.getLogger("kvferry")

DEFAULT_GROUP = "default"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_WARNING_INTERVAL_S = 10.0
_next_warning_at = -math.inf


def check_counts(source_count: int, target_count: int) -> None:
    """Raise unless a transfer has as many sources as targets, and no more than the limit."""
    if source_count != target_count:
        raise CountMismatch(
            f"{source_count} source blocks but {target_count} target blocks",
            source_count=source_count,
            target_count=target_count,
        )
    limits.IDS_PER_TRANSFER.check(source_count)


def warn_if_empty(block_count: int) -> bool:
    """Return whether a transfer has no blocks. That is allowed, but logged as a likely mistake."""
    global _next_warning_at
    if block_count:
        return False
    now = time.monotonic()
    if now >= _next_warning_at:
        _next_warning_at = now + _WARNING_INTERVAL_S
        log.warning("empty transfer: no blocks were named, so nothing was copied")
    return True


def check_targets(targets: Ids | Index, sources_in_same_pool: Ids | Index | None = None) -> None:
    """Refuse targets that repeat or are also sources, since the copies have no fixed order."""
    block = find_repeat(targets)
    if block is not None:
        raise DuplicateTarget(f"block {block} is a target twice", id=block)
    if sources_in_same_pool is None:
        return
    block = find_common(sources_in_same_pool, targets)
    if block is not None:
        raise OverlappingBlocks(f"block {block} is both a source and a target", id=block)


def check_range(ids: Ids | Index, pool: str, capacity: int) -> None:
    """Raise BlockOutOfRange unless every id is below the pool's capacity."""
    block = highest(ids)
    if block >= capacity:
        raise BlockOutOfRange(
            f"pool {pool} has no block {block}: it has {capacity} blocks",
            pool=pool,
            id=block,
            capacity=capacity,
        )


def reject_unknown_fields(message: Message) -> None:
    """Raise Unsupported if `message` has a field that this version does not know.

    Such a field may change the meaning of the others, so it is not safe to ignore.
    """
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        kind = message.DESCRIPTOR.name
        raise Unsupported(f"the {kind} has a field from a later version of kvferry")


def check_name(name: str, what: str) -> str:
    """Return `name`, if it is valid for a group, a pool or a sharing domain.

    The alphabet is small so that a name needs no escaping in paths, logs and metric labels.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name!r:.60} is not a {what} name: use up to 63 letters, digits, '.', '_' and '-',"
            " starting with a letter or a digit"
        )
    return name


def check_id(name: str, what: str) -> str:
    """Return `name`, if it is a valid id. `what` is "request" or "handoff"."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidRequest(f"a {what} id must be printable text, not {name!r:.60}")
    limits.REQUEST_ID_BYTES.check(len(name.encode()))
    return name


def check_timeout(timeout_s: float) -> float:
    """Return a transfer's timeout, if it is positive and within the limit."""
    timeout_s = check_seconds(timeout_s, "a timeout")
    limits.TIMEOUT_S.check(timeout_s)
    return timeout_s


def check_priority(priority: int) -> int:
    """Return a transfer's priority, if it is within the allowed range."""
    return check_int(priority, "a priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
