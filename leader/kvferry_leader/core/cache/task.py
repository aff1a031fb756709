"""How the cache learns what became of the copies that it has started."""

from collections.abc import Callable

from kvferry.validation.ids import Index
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.index.tree import Tree
from kvferry_leader.core.transfers.copy import Copy
from kvferry_leader.core.transfers.operation import Operation

# This is called when a background copy ends, with its blocks, whether it succeeded, and the time.
OnEnded = Callable[[Metadata, bool, float], None]


class CacheTask:
    """The cache's `context` for an operation or a copy, to which the leader passes completions."""

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        """Handle the success or failure of the operation, before its caller is answered."""

    def on_copy_released(self, copy: Copy, now: float) -> None:
        """Handle the moment from which no worker can touch the copy's blocks any more."""


def finish_write(tree: Tree, slots: Index, operation: Operation) -> None:
    """Make newly written slots readable if every rank has them, and otherwise drop them."""
    if operation.error is None:
        tree.mark_filled(slots)
    else:
        tree.drop(slots, Fate.STORE_FAILED)
