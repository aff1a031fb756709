"""What an engine tells a cache of its layers, and of which blocks matter."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from kvferry import limits
from kvferry.errors import InvalidRequest
from kvferry.v1 import cache_pb2 as pb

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
        if not 0 < self.tokens < 1 << 32:
            raise InvalidRequest(f"no window has {self.tokens} tokens")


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
        numbers = self.priority, self.start, 0 if self.end is None else self.end
        if not all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers):
            raise InvalidRequest(f"a priority and a range are whole numbers: {self}")
        if not 0 <= self.priority <= limits.MAX_RETENTION:
            raise InvalidRequest(f"a retention runs from 0 to 100, not {self.priority}")
        if not 0 <= self.start < (_MOST_TOKENS if self.end is None else self.end) <= _MOST_TOKENS:
            raise InvalidRequest(f"there are no tokens from {self.start} to {self.end}")
        if self.duration is not None:
            if not (isinstance(self.duration, Real) and self.duration > 0):
                raise InvalidRequest(f"a duration must be above zero, not {self.duration!r:.40}")
            limits.RETENTION_S.check(self.duration)


Retentions = int | Retention | Iterable[Retention]  # a number is a priority for all


def as_retentions(retention: Retentions) -> list[Retention]:
    if isinstance(retention, Retention) or not isinstance(retention, Iterable):
        retention = [retention if isinstance(retention, Retention) else Retention(retention)]
    ranges = list(retention)
    limits.RETENTION_RANGES.check(len(ranges))
    if not all(isinstance(span, Retention) for span in ranges):
        raise InvalidRequest("a retention is a number, a Retention or a list of those objects")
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
