"""Checks and encodes an engine's block tables.

An engine has one table for each layer group. Entry i of a table is the id of the engine's block at
position i of the prompt, or PLACEHOLDER if the layer group has no block there.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.protocol.encoding import make_table
from kvferry.v1.cache_pb2 import BlockTable
from kvferry.validation.arguments import is_sliceable
from kvferry.validation.ids import ID, as_ids


class Placeholder(enum.Enum):
    """Marks a position at which a layer group has no block.

    That is so before the start of a sliding window, and between the snapshots of a recurrent state.
    """

    PLACEHOLDER = enum.auto()

    def __repr__(self) -> str:
        return self.name


PLACEHOLDER: Final = Placeholder.PLACEHOLDER
Entry = int | Literal[Placeholder.PLACEHOLDER]
Table = Sequence[Entry]
# The entries that each layer group's table has gained, with None for no entries.
NewBlocks = Sequence[Table | None] | Table | None


def as_tables(tables: Sequence[Table] | Table, layer_group_count: int) -> Sequence[Table]:
    """Return one table for each layer group. A single table need not be wrapped in a list."""
    if not is_sliceable(tables):
        unwrapped = True
    elif layer_group_count == 1:
        unwrapped = not (len(tables) == 1 and is_sliceable(tables[0]))
    else:
        unwrapped = False
    wrapped: Sequence[Any] = [tables] if unwrapped else tables
    if len(wrapped) != layer_group_count or not all(map(is_sliceable, wrapped)):
        raise InvalidRequest(
            f"give a block table, which is a list of ids, for each of the cache's"
            f" {layer_group_count} layer groups"
        )
    return wrapped


def encode_tables(tables: Iterable[Table], first: int, end: int) -> list[BlockTable]:
    """Encode the positions in `range(first, end)` of each table, leaving out placeholders."""
    encoded = []
    for table in tables:
        entries = _slice_table(table, first, end)
        positions = np.arange(first, end, dtype=ID)
        # Arrays, tensors and ranges hold only numbers, so they are not searched.
        may_have_placeholders = isinstance(entries, Sequence) and not isinstance(entries, range)
        if may_have_placeholders and PLACEHOLDER in entries:
            positions = positions[[entry is not PLACEHOLDER for entry in entries]]
            entries = [entry for entry in entries if entry is not PLACEHOLDER]
        encoded.append(make_table(positions, as_ids(entries)))
    return encoded


def count_blocks(tables: Iterable[Table], first: int, end: int) -> int:
    """Count the entries at the positions in `range(first, end)` that are not placeholders."""
    slices = (_slice_table(table, first, end) for table in tables)
    return sum(entry is not PLACEHOLDER for entries in slices for entry in entries)


def parse_new_blocks(
    new_blocks: NewBlocks, layer_group_count: int, resumed: bool
) -> list[list[Entry]]:
    """Check a step's `new_blocks`, and return the entries to append to each layer group's table.

    If the sequence has `resumed`, they are the whole tables, so none of them may be None.
    """
    if not (new_blocks is None or is_sliceable(new_blocks)):
        raise InvalidRequest(
            f"new_blocks must have a list for each layer group, not {new_blocks!r:.40}"
        )
    parts: list[Any] = [None] * layer_group_count if new_blocks is None else list(new_blocks)
    if resumed and any(part is None for part in parts):
        raise InvalidRequest(
            "with resumed=True, new_blocks must have each layer group's whole table, not None"
        )
    tables = as_tables([() if part is None else part for part in parts], layer_group_count)
    for table in tables:
        as_ids([entry for entry in table if entry is not PLACEHOLDER])  # This only checks them.
    # Ids are copied as plain numbers, because a tensor's elements are views of reusable memory.
    return [[entry if entry is PLACEHOLDER else int(entry) for entry in table] for table in tables]


def _slice_table(table: Table, first: int, end: int) -> Any:
    if len(table) < end:
        raise InvalidRequest(
            f"a block table has {len(table)} entries, and this call needs {end}. Tables start at"
            " position 0 of the prompt"
        )
    return table[first:end]
