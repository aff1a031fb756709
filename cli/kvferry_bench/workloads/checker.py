"""What the workloads on one group share: expected bytes, bounded waits and counts of outcomes."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, TypeVar

from kvferry import Client, GroupState, IoError, KvferryError, TransferFuture
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.known_bytes import known_bytes

T = TypeVar("T")
# This returns each rank's bytes for blocks with some content ids, as `Client.write` takes them.
BlockData = Callable[[list[int]], list[bytes]]

TIMEOUT_S = 20  # The deadline that workloads give to their calls.
DEFAULT_BLOCK_TOKENS = 16  # This applies to a group whose format does not state a block size.
_GONE_BATCHES_KEPT = 1024


class Checker:
    """Counts the outcomes of the calls on one group, and checks the guarantees that all calls have.

    Every future must end by its deadline, and every failed transfer must settle, which means that
    no worker can touch its blocks any more. A checker is used by one thread at a time.

    `outcomes` counts "ok", each error's reason in lower case, "object gone" (see `count_error`),
    and the names that workloads give to `record_verified`.
    """

    def __init__(
        self,
        client: Client,
        group: GroupState,
        settle_timeout_s: float = math.inf,
        block_data: BlockData | None = None,
    ) -> None:
        """By default, each rank's bytes of a block are unrelated to the other ranks'."""
        self.block_data = block_data or self._unrelated_data
        self.client = client
        self.group = group
        self.outcomes: Counter[str] = Counter()
        self.last_errors: dict[str, str] = {}  # The latest message for each outcome.
        self.checked_bytes = 0
        self._settle_timeout_s = settle_timeout_s
        self._gone_batches: deque[str] = deque(maxlen=_GONE_BATCHES_KEPT)

    def _unrelated_data(self, content_ids: list[int]) -> list[bytes]:
        workers = self.group.workers.items()
        return [known_bytes(content_ids, rank, worker.block_bytes) for rank, worker in workers]

    def wait(self, future: TransferFuture[Any]) -> BaseException | None:
        """Wait for a future to end and return its error, if any. Nothing is recorded."""
        try:
            return future.exception(2 * TIMEOUT_S)
        except TimeoutError:
            raise CheckFailed(
                f"a future with a deadline of {TIMEOUT_S} s had not ended after {2 * TIMEOUT_S} s"
            ) from None

    def result(self, future: TransferFuture[T]) -> T:
        """Wait for a future, record its success and return its result.

        An error is raised without being recorded, so the caller must pass it to `record`.
        """
        if error := self.wait(future):
            raise error
        self.record(None)
        return future.result()

    def record(self, error: BaseException | None) -> None:
        """Count one call's outcome. After an error, wait until its transfer has settled."""
        if error is None:
            self.outcomes["ok"] += 1
        elif not isinstance(error, KvferryError):
            raise error
        else:
            self.count_error(error)
            if not self.client.wait_settled(error, self._settle_timeout_s):
                raise CheckFailed(
                    f"a transfer had not settled {self._settle_timeout_s} s after it failed"
                    f" with: {error}"
                )

    def count_error(self, error: KvferryError) -> None:
        """Count an error, without waiting for anything to settle.

        A hit may be on a batch that has since been deleted from the object store. That counts as
        "object gone", but only once for each batch, since the leader must then forget it.
        """
        outcome, batch = error.reason.lower(), error.metadata.get("batch")
        if isinstance(error, IoError) and batch and batch not in self._gone_batches:
            self._gone_batches.append(batch)
            outcome = "object gone"
        self.outcomes[outcome] += 1
        self.last_errors[outcome] = str(error)

    def record_verified(self, data: list[bytes], outcome: str | None = None) -> None:
        """Count bytes that were read back and found correct, and optionally how they got there."""
        self.checked_bytes += sum(map(len, data))
        if outcome:
            self.outcomes[outcome] += 1
