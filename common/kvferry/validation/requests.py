"""The checks that need no knowledge of the cluster. Client, leader and worker all use these."""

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
from kvferry.validation.arguments import check_seconds, check_whole
from kvferry.validation.ids import Ids, Index, find_common, find_repeat, highest

log = logging.getLogger("kvferry")

DEFAULT_GROUP = "default"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
_WARNING_INTERVAL_S = 10.0
_next_warning_at = -math.inf


def has_work(source_count: int, target_count: int) -> bool:
    """Whether a transfer has anything to copy. An empty one is allowed, but probably a mistake."""
    if source_count != target_count:
        raise CountMismatch(
            f"{source_count} source blocks but {target_count} target blocks",
            source_count=source_count,
            target_count=target_count,
        )
    if source_count == 0:
        _warn_of_empty_transfer()
        return False
    limits.IDS_PER_TRANSFER.check(source_count)
    return True


def _warn_of_empty_transfer() -> None:
    global _next_warning_at
    now = time.monotonic()
    if now >= _next_warning_at:
        _next_warning_at = now + _WARNING_INTERVAL_S
        log.warning("empty transfer: no blocks were named, so nothing was copied")


def check_targets(targets: Ids | Index, sources_in_same_pool: Ids | Index | None = None) -> None:
    """Refuse ids whose outcome would depend on the order of the copies."""
    if (block := find_repeat(targets)) is not None:
        raise DuplicateTarget(f"block {block} is a target twice", id=block)
    if sources_in_same_pool is None:
        return
    if (block := find_common(sources_in_same_pool, targets)) is not None:
        raise OverlappingBlocks(f"block {block} is both a source and a target", id=block)


def check_range(ids: Ids | Index, pool: str, capacity: int) -> None:
    if (block := highest(ids)) >= capacity:
        raise BlockOutOfRange(
            f"pool {pool} has no block {block}: it has {capacity} blocks",
            pool=pool,
            id=block,
            capacity=capacity,
        )


def reject_unknown_fields(message: Message) -> None:
    """A field from a later version may change what the rest means, so none is passed over."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        kind = message.DESCRIPTOR.name
        raise Unsupported(f"the {kind} has a field from a later version of kvferry")


def check_name(name: str, what: str) -> str:
    """Names are kept plain so that they stay text in paths, logs and metric labels."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name!r:.60} is not a {what} name: use up to 48 letters, digits, '.', '_' and '-',"
            " starting with a letter or a digit"
        )
    return name


def check_id(name: str, what: str) -> str:
    """Of a "request" or a "handoff"."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidRequest(f"a {what} id is printable text, not {name!r:.60}")
    limits.REQUEST_ID_BYTES.check(len(name.encode()))
    return name


def check_timeout(timeout_s: float) -> float:
    limits.TIMEOUT_S.check(timeout_s := check_seconds(timeout_s, "a timeout"))
    return timeout_s


def check_priority(priority: int) -> int:
    return check_whole(priority, "a priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
