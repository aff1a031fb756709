"""The layer groups, retention priorities and eviction policies of a prefix cache."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.errors import InvalidRequest
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.arguments import (
    MAX_UINT32,
    check_each,
    check_int,
    check_seconds,
    set_frozen_fields,
)

_MAX_TOKENS = 1 << 63
POLICIES = {"learned": pb.EVICTION_POLICY_LEARNED, "lru": pb.EVICTION_POLICY_LRU}


@dataclass(frozen=True)
class FullAttention:
    """A layer group with full attention. A hit needs every block of the prefix."""


@dataclass(frozen=True)
class SlidingWindow:
    """A layer group in which a token attends to itself and the `tokens` - 1 tokens before it."""

    tokens: int

    def __post_init__(self) -> None:
        set_frozen_fields(self, tokens=check_int(self.tokens, "a window's length", 1, MAX_UINT32))


@dataclass(frozen=True)
class RecurrentState:
    """A layer group, such as Mamba, whose block is a snapshot of its state at the block's end."""


LayerGroup = FullAttention | SlidingWindow | RecurrentState


def encode_layer_group(group: LayerGroup) -> pb.LayerGroup:
    """Return the protobuf form of a layer group."""
    match group:
        case FullAttention():
            return pb.LayerGroup(attention=pb.ATTENTION_FULL)
        case SlidingWindow(tokens):
            return pb.LayerGroup(attention=pb.ATTENTION_SLIDING_WINDOW, window_tokens=tokens)
        case RecurrentState():
            return pb.LayerGroup(attention=pb.ATTENTION_RECURRENT)
    raise InvalidRequest(
        "a layer group must be FullAttention(), SlidingWindow(tokens) or RecurrentState(),"
        f" not {group!r:.40}"
    )


@dataclass(frozen=True)
class Retention:
    """The eviction priority of the blocks whose first token is in the range [`start`, `end`).

    Priorities run from 0 to 100, and the lowest is evicted first. After `duration` seconds without
    use, a block's priority returns to the default of 35.
    """

    priority: int
    start: int = 0
    end: int | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        priority = check_int(self.priority, "a retention's priority", maximum=limits.MAX_RETENTION)
        start = check_int(self.start, "a retention's start", maximum=_MAX_TOKENS - 1)
        end, duration = self.end, self.duration
        if end is not None:
            end = check_int(end, "a retention's end", start + 1, _MAX_TOKENS)
        if duration is not None:
            duration = check_seconds(duration, "a duration")
            limits.RETENTION_S.check(duration)
        set_frozen_fields(self, priority=priority, start=start, end=end, duration=duration)


# The forms of a `retention` argument. A plain number is the priority of all blocks.
Retentions = int | Retention | Iterable[Retention]


def as_retentions(retention: Retentions) -> list[Retention]:
    """Return any form of a `retention` argument as a checked list of ranges."""
    if isinstance(retention, Retention):
        retention = [retention]
    elif not isinstance(retention, Iterable):
        retention = [Retention(retention)]
    rule = "a retention must be a number, a Retention or a list of those objects"
    ranges = check_each(retention, Retention, rule)
    limits.RETENTION_RANGES.check(len(ranges))
    return ranges


def encode_retention(retention: Retentions) -> list[pb.Retention]:
    """Return the protobuf form of a `retention` argument, in which 0 stands for None."""
    return [
        pb.Retention(
            first_token=span.start,
            end_token=span.end or 0,
            priority=span.priority,
            duration_s=float(span.duration or 0),
        )
        for span in as_retentions(retention)
    ]
