"""What an engine tells a cache of its layers, and of which blocks matter."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.errors import InvalidRequest
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.arguments import (
    MAX_UINT32,
    check_each,
    check_seconds,
    check_whole,
    keep_checked,
)

_MOST_TOKENS = 1 << 63
POLICIES = {"learned": pb.EVICTION_POLICY_LEARNED, "lru": pb.EVICTION_POLICY_LRU}


@dataclass(frozen=True)
class FullAttention:
    """Layers that need every block of a prefix."""


@dataclass(frozen=True)
class SlidingWindow:
    """Layers in which a token attends to itself and the `tokens` - 1 before it."""

    tokens: int

    def __post_init__(self) -> None:
        keep_checked(self, tokens=check_whole(self.tokens, "a window's length", 1, MAX_UINT32))


@dataclass(frozen=True)
class RecurrentState:
    """Layers whose block at a position is a snapshot of their state at its end."""


LayerGroup = FullAttention | SlidingWindow | RecurrentState


def encode_layer_group(group: LayerGroup) -> pb.LayerGroup:
    match group:
        case FullAttention():
            return pb.LayerGroup(attention=pb.ATTENTION_FULL)
        case SlidingWindow(tokens):
            return pb.LayerGroup(attention=pb.ATTENTION_SLIDING_WINDOW, window_tokens=tokens)
        case RecurrentState():
            return pb.LayerGroup(attention=pb.ATTENTION_RECURRENT)
    raise InvalidRequest("layer groups are FullAttention(), SlidingWindow(n) and the like")


@dataclass(frozen=True)
class Retention:
    """How much to keep the blocks whose first token lies from `start` to before `end`.

    The lowest priority is evicted first. After `duration` seconds without use, it is 35 again.
    """

    priority: int
    start: int = 0
    end: int | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        priority = check_whole(self.priority, "a retention's priority", most=limits.MAX_RETENTION)
        start = check_whole(self.start, "a retention's start", most=_MOST_TOKENS - 1)
        if (end := self.end) is not None:
            end = check_whole(end, "a retention's end", start + 1, _MOST_TOKENS)
        if (duration := self.duration) is not None:
            limits.RETENTION_S.check(duration := check_seconds(duration, "a duration"))
        keep_checked(self, priority=priority, start=start, end=end, duration=duration)


Retentions = int | Retention | Iterable[Retention]  # a number is a priority for all


def as_retentions(retention: Retentions) -> list[Retention]:
    if isinstance(retention, Retention) or not isinstance(retention, Iterable):
        retention = [retention if isinstance(retention, Retention) else Retention(retention)]
    rule = "a retention is a number, a Retention or a list of those objects"
    limits.RETENTION_RANGES.check(len(ranges := check_each(retention, Retention, rule)))
    return ranges


def encode_retention(retention: Retentions) -> list[pb.Retention]:
    return [
        pb.Retention(
            first_token=span.start,
            end_token=span.end or 0,
            priority=span.priority,
            duration_s=float(span.duration or 0),
        )
        for span in as_retentions(retention)
    ]
