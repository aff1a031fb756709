"""Checks of the plain values that a Python caller gives, made before anything is changed or sent.

`what` names the argument in the error. Numbers come back as Python's own, since numpy's narrow ones
would wrap around, or round a deadline.
"""

import operator
import threading
from collections.abc import Iterable
from numbers import Real
from types import UnionType
from typing import Any, TypeVar

from kvferry.errors import InvalidRequest

T = TypeVar("T")

MAX_UINT32, MAX_UINT64 = (1 << 32) - 1, (1 << 64) - 1
_NUMBERS: Any = float, int, Real  # the first two only for speed


def check_whole(value: Any, what: str, least: int = 0, most: int = MAX_UINT64) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    except TypeError:
        pass
    span = f"from {least} up" if most == MAX_UINT64 else f"from {least} to {most}"
    raise InvalidRequest(f"{what} is a whole number {span}, not {value!r:.40}")


def check_seconds(value: Any, what: str) -> float:
    """Above zero. The most is for the caller to say."""
    if isinstance(value, _NUMBERS) and value > 0:
        return value if isinstance(value, int) else float(value)
    raise InvalidRequest(f"{what} must be a number of seconds above zero, not {value!r:.40}")


def check_wait(timeout_s: Any) -> float:
    """A wait may be endless, as for None, and one whose time has run out still looks once."""
    if timeout_s is None:
        return threading.TIMEOUT_MAX
    if isinstance(timeout_s, _NUMBERS) and timeout_s <= 0:
        return 0.0
    return min(check_seconds(timeout_s, "a timeout"), threading.TIMEOUT_MAX)


def check_kind(value: T, kind: type | UnionType, rule: str) -> T:
    """`rule` says what is wanted, such as "a prompt is a Prompt"."""
    if not isinstance(value, kind):
        raise InvalidRequest(f"{rule}, not {value!r:.40}")
    return value


def check_each(values: Iterable[T], kind: type, rule: str) -> list[T]:
    try:
        each = iter(values)
    except TypeError:
        raise InvalidRequest(f"{rule}, not {values!r:.40}") from None
    return [check_kind(value, kind, rule) for value in each]


def keep_checked(frozen: object, **fields: object) -> None:
    """For a frozen dataclass, which must hold what the checks returned, not what it was given."""
    vars(frozen).update(fields)


def is_list(value: Any) -> bool:
    """Whatever can be sliced, such as an array or a tensor that has an axis."""
    try:
        value[:0]
    except (TypeError, LookupError):
        return False
    return True
