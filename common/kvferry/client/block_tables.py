"""An engine's block tables: for each layer group, which of its blocks holds each position."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.protocol.encoding import make_table
from kvferry.v1.cache_pb2 import BlockTable
from kvferry.validation.arguments import is_list
from kvferry.validation.ids import ID, as_ids


class Placeholder(enum.Enum):
    """Stands where a layer group has no block: before its window, or between snapshots."""

    PLACEHOLDER = enum.auto()

    def __repr__(self) -> str:
        return self.name


PLACEHOLDER: Final = Placeholder.PLACEHOLDER
Entry = int | Literal[Placeholder.PLACEHOLDER]
Table = Sequence[Entry]
Change = Sequence[Table | None] | Table | None


def as_tables(tables: Sequence[Table] | Table, groups: int) -> Sequence[Table]:
    """With one layer group, its table may be given bare."""
    bare = not is_list(tables) or (groups == 1 and not (len(tables) == 1 and is_list(tables[0])))
    found: Sequence[Any] = [tables] if bare else tables
    if len(found) != groups or not all(map(is_list, found)):
        raise InvalidRequest(
            f"give a block table, a list of ids, for each of {groups} layer groups"
        )
    return found


def encode(tables: Iterable[Table], first: int, end: int) -> list[BlockTable]:
    """Their entries from position `first` to before `end`."""
    encoded = []
    for table in tables:
        entries = _entries(table, first, end)
        positions = np.arange(first, end, dtype=ID)
        if (
            isinstance(entries, Sequence)
            and not isinstance(entries, range)
            and PLACEHOLDER in entries
        ):
            positions = positions[[entry is not PLACEHOLDER for entry in entries]]
            entries = [entry for entry in entries if entry is not PLACEHOLDER]
        encoded.append(make_table(positions, as_ids(entries)))
    return encoded


def count_blocks(tables: Iterable[Table], first: int, end: int) -> int:
    """How many entries from position `first` to before `end` are not placeholders."""
    parts = (_entries(table, first, end) for table in tables)
    return sum(entry is not PLACEHOLDER for part in parts for entry in part)


def _entries(table: Table, first: int, end: int) -> Any:
    if len(table) < end:
        raise InvalidRequest(f"a block table has {len(table)} entries, and needs {end}")
    return table[first:end]


def read_change(change: Change, groups: int, resumed: bool) -> list[list[Entry]]:
    """What each layer group's table gains; or, if the sequence has `resumed`, all that it holds."""
    if not (change is None or is_list(change)):
        raise InvalidRequest(f"new blocks are a list for each layer group, not {change!r:.40}")
    parts: list[Any] = [None] * groups if change is None else list(change)
    if resumed and any(part is None for part in parts):
        raise InvalidRequest("a sequence that resumes must give its whole table")
    tables = as_tables([() if part is None else part for part in parts], groups)
    for table in tables:
        as_ids([entry for entry in table if entry is not PLACEHOLDER])
    # As plain numbers, since a tensor's elements are views, and its owner may fill it again.
    return [[e if e is PLACEHOLDER else int(e) for e in table] for table in tables]
