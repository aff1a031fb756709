"""Keeps an engine's blocks out of use for as long as a worker may touch them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvferry import KvferryError, TransferFuture
from kvferry_engine.connection import CacheConnection

# A load or a store is expected to end within this time.
_EXPECTED_DURATION_S = 1
_POLL_INTERVAL_S = 0.001

# Blocks are the engine's own objects, which this module only passes back to the engine.
BlocksCallback = Callable[[Sequence[Any]], object]
# Receives a transfer's result, or None if the transfer failed or never started.
ResultCallback = Callable[[Any], None]


@dataclass(eq=False)
class TrackedTransfer:
    """A load, store, offer or take, with the engine's blocks that are pinned for it."""

    blocks: Sequence[Any]
    on_end: ResultCallback | None
    # The attachment generation in which it was submitted.
    attachment_generation: int = 0
    # The monotonic time until which the engine may count on getting the blocks back soon.
    expected_by: float = 0.0
    # None until it has been submitted, and for good if submitting it failed.
    future: TransferFuture[Any] | None = None


class TransferTracker:
    """Owns the pins on an engine's blocks, and releases each only when no worker can touch it.

    A transfer usually ends settled, and its blocks are released at once. One that ends unsettled,
    for example because its worker froze, may still be reading or writing. The tracker then starts a
    new attachment generation, and keeps the blocks until every rank has fenced its worker.

    Call it from the scheduler's thread only. Every callback runs on that thread too.
    """

    def __init__(
        self, connection: CacheConnection, ranks: int, *, pin: BlocksCallback, unpin: BlocksCallback
    ) -> None:
        """`pin` adds a reference to each of the engine's blocks, and `unpin` removes it again."""
        self._connection = connection
        self._pin, self._unpin = pin, unpin
        self._open: set[TrackedTransfer] = set()
        # The client's callback thread appends to this queue, and `poll` empties it.
        self._ended: deque[TrackedTransfer] = deque()
        self._awaiting_fence: list[TrackedTransfer] = []
        self._generation_by_rank = dict.fromkeys(range(ranks), 0)

    def __len__(self) -> int:
        """Return the number of transfers that have been prepared and not yet released."""
        return len(self._open)

    def prepare(
        self, blocks: Sequence[Any], on_end: ResultCallback | None = None
    ) -> TrackedTransfer:
        """Pin the blocks for a transfer. The caller must later `start` or `abandon` it."""
        self._pin(blocks)
        transfer = TrackedTransfer(blocks, on_end)
        self._open.add(transfer)
        return transfer

    def start(
        self,
        transfer: TrackedTransfer,
        submit: Callable[[], TransferFuture[Any]],
        *,
        long_lived: bool = False,
    ) -> None:
        """Send a prepared transfer by calling `submit`. If that raises, abandon the transfer.

        A `long_lived` transfer, such as an offer, is left out of `blocks_released_soon`.
        """
        transfer.attachment_generation = self._connection.attachment_generation
        if not long_lived:
            transfer.expected_by = time.monotonic() + _EXPECTED_DURATION_S
        try:
            transfer.future = submit()
        except KvferryError as error:
            self._connection.on_error(error)
            self.abandon(transfer)
        else:
            transfer.future.add_done_callback(lambda _: self._ended.append(transfer))

    def abandon(self, transfer: TrackedTransfer) -> None:
        """Give up a transfer that was not started: unpin its blocks, and pass None to `on_end`."""
        self._release(transfer)

    def poll(self) -> None:
        """Release every transfer that has settled or has been fenced."""
        while self._ended:
            self._on_ended(self._ended.popleft())
        if self._awaiting_fence:
            reached_by_all = min(self._generation_by_rank.values())
            fenced = [
                each for each in self._awaiting_fence if each.attachment_generation < reached_by_all
            ]
            for transfer in fenced:
                self._awaiting_fence.remove(transfer)
                self._release(transfer)

    def wait_briefly(self) -> None:
        """Block until the transfers that should end in a moment are released, or are overdue."""
        while any(time.monotonic() < each.expected_by for each in self._open):
            time.sleep(_POLL_INTERVAL_S)
            self.poll()

    def on_ranks_fenced(self, generation_by_rank: dict[int, int]) -> None:
        """Record the attachment generations that these ranks have reached, for the next `poll`."""
        self._generation_by_rank |= generation_by_rank

    def blocks_released_soon(self) -> Iterator[Any]:
        """Return the pinned blocks of the transfers that are expected to end in a moment."""
        now = time.monotonic()
        return (block for each in self._open if now < each.expected_by for block in each.blocks)

    def _release(self, transfer: TrackedTransfer, result: object = None) -> None:
        """Unpin a transfer's blocks, and call its `on_end` with `result`."""
        self._open.remove(transfer)
        self._unpin(transfer.blocks)
        if transfer.on_end:
            transfer.on_end(result)

    def _on_ended(self, transfer: TrackedTransfer) -> None:
        """Release a transfer that has settled, or else keep it until the ranks have fenced."""
        assert transfer.future is not None
        error = transfer.future.exception()
        if error is None:
            self._release(transfer, transfer.future.result())
            return
        self._connection.on_error(error)
        if getattr(error, "settled", False):
            self._release(transfer)
            return
        self._awaiting_fence.append(transfer)
        # If a later generation has already begun, the fence for that one covers this transfer too.
        if transfer.attachment_generation == self._connection.attachment_generation:
            self._connection.advance_generation()
