"""`Blocks`, with which a caller names the source or the target of a transfer."""

from collections.abc import Iterable

from kvferry.validation.arguments import check_type
from kvferry.validation.ids import as_ids
from kvferry.validation.requests import DEFAULT_GROUP, check_name


class Blocks:
    """An ordered list of blocks in one pool of one group, such as `Blocks("host", [3, 1])`.

    `ids` is copied, so the caller may reuse its list or array.
    """

    __slots__ = ("group", "ids", "pool")

    def __init__(self, pool: str, ids: Iterable[int], group: str = DEFAULT_GROUP) -> None:
        self.pool = check_name(pool, "pool")
        check_type(group, str, "a group's name must be a string")
        self.group = check_name(group or DEFAULT_GROUP, "group")
        self.ids = as_ids(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blocks) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Blocks({self.pool!r}, {self.ids}, group={self.group!r})"

    def _key(self) -> tuple[str, str, bytes]:
        return self.group, self.pool, self.ids.tobytes()


def check_blocks(*arguments: Blocks) -> None:
    """Raise InvalidRequest unless every argument is a `Blocks`."""
    for argument in arguments:
        check_type(argument, Blocks, 'blocks must be given as in Blocks("host", [0, 1])')
