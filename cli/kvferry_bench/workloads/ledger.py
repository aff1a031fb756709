"""What workloads share: their bytes, their waits and their counts."""

import math
from collections import Counter
from typing import Any, TypeVar

from kvferry import (
    Client,
    GroupState,
    KvferryError,
    TransferFuture,
)
from kvferry_bench.workloads.known_bytes import known_bytes

T = TypeVar("T")

TIMEOUT_S = 20
BLOCK_TOKENS = 16  # for a group whose format has none


class BrokenPromise(Exception):
    """The cluster did what it promises never to do."""


class Ledger:
    """What the workloads on one group have seen."""

    def __init__(self, client: Client, group: GroupState, patience_s: float = math.inf) -> None:
        """`patience_s` is how long a failed transfer may take to settle."""
        self.client, self.group = client, group
        self.outcomes: Counter[str] = Counter()
        self.checked_bytes = 0
        self._patience_s = patience_s

    def content(self, identities: list[int]) -> list[bytes]:
        sizes = {rank: worker.block_bytes for rank, worker in self.group.workers.items()}
        return [known_bytes(identities, rank, size) for rank, size in sizes.items()]

    def wait(self, future: TransferFuture[Any]) -> BaseException | None:
        try:
            return future.exception(2 * TIMEOUT_S)
        except TimeoutError:
            raise BrokenPromise("a future did not end by its deadline") from None

    def see(self, future: TransferFuture[T]) -> T:
        """Counts a success. A failure is raised, for the caller to `note`."""
        if error := self.wait(future):
            raise error
        self.note(None)
        return future.result()

    def note(self, error: BaseException | None) -> None:
        if error is None:
            self.outcomes["ok"] += 1
        elif not isinstance(error, KvferryError):
            raise error
        else:
            self.outcomes[error.reason.lower()] += 1
            if not self.client.wait_settled(error, self._patience_s):
                raise BrokenPromise(f"a transfer never settled after: {error}")
