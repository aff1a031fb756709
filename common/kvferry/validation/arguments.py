"""Checks on the plain values that a Python caller passes, made before anything is changed or sent.

Each check raises InvalidRequest, in whose message `what` names the argument. Numbers are returned
as Python's int or float, because numpy's narrow types would wrap around, or round a deadline.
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
# Real includes float and int, but testing for those two first is much faster.
_NUMBERS: Any = float, int, Real


def check_int(value: Any, what: str, minimum: int = 0, maximum: int = MAX_UINT64) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum` and not a bool."""
    try:
        number = operator.index(value)
        if minimum <= number <= maximum and not isinstance(value, bool):
            return number
    except TypeError:
        pass
    span = f"from {minimum} up" if maximum == MAX_UINT64 else f"from {minimum} to {maximum}"
    raise InvalidRequest(f"{what} must be an integer {span}, not {value!r:.40}")


def check_seconds(value: Any, what: str) -> float:
    """Return `value`, if it is a positive number of seconds. The caller checks any maximum."""
    if isinstance(value, _NUMBERS) and value > 0:
        return value if isinstance(value, int) else float(value)
    raise InvalidRequest(f"{what} must be a number of seconds above zero, not {value!r:.40}")


def check_wait(timeout_s: Any) -> float:
    """Return the timeout of a wait as a number that `threading` accepts.

    None means no limit. Zero or less means to check once without waiting.
    """
    if timeout_s is None:
        return threading.TIMEOUT_MAX
    if isinstance(timeout_s, _NUMBERS) and timeout_s <= 0:
        return 0.0
    return min(check_seconds(timeout_s, "a timeout"), threading.TIMEOUT_MAX)


def check_type(value: T, kind: type | UnionType, rule: str) -> T:
    """Return `value`, if it has the type `kind`.

    `rule` starts the error's message, as in "a name must be a string".
    """
    if not isinstance(value, kind):
        raise InvalidRequest(f"{rule}, not {value!r:.40}")
    return value


def check_each(values: Iterable[T], kind: type, rule: str) -> list[T]:
    """Return `values` as a list, if it is iterable and every item has the type `kind`."""
    try:
        items = iter(values)
    except TypeError:
        raise InvalidRequest(f"{rule}, not {values!r:.40}") from None
    return [check_type(value, kind, rule) for value in items]


def set_frozen_fields(frozen: object, **fields: object) -> None:
    """Replace fields of a frozen dataclass with the normalized values that the checks returned."""
    vars(frozen).update(fields)


def is_sliceable(value: Any) -> bool:
    """Return whether `value` can be sliced, like a list, or a tensor with at least one axis."""
    try:
        value[:0]
    except (TypeError, LookupError):
        return False
    return True
