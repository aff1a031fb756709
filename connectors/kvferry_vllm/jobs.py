"""Transfers under way. vLLM gets a job's blocks back only when no worker can touch them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvferry import KvferryError, TransferFuture
from kvferry_vllm.link import Link

_SOON_S = 1


@dataclass(eq=False)
class Job:
    blocks: Sequence[Any]
    then: Callable[[Any], None]
    era: int = 0
    due_at: float = 0.0  # until when its blocks are worth waiting for
    future: TransferFuture[Any] | None = None


class Jobs:
    """For the scheduler's thread alone."""

    def __init__(self, link: Link, block_pool: Any, ranks: int) -> None:
        self._link, self._block_pool = link, block_pool
        self._jobs: set[Job] = set()
        self._ended: deque[Job] = deque()  # filled by the client's thread
        self._unsettled: list[Job] = []
        self._eras = dict.fromkeys(range(ranks), 0)

    def __len__(self) -> int:
        return len(self._jobs)

    def hold(self, blocks: Sequence[Any], then: Callable[[Any], None] = lambda _: None) -> Job:
        """`then` gets the job's result, or None if it has none. Go on with `start` or `drop`."""
        self._block_pool.touch(blocks)
        self._jobs.add(job := Job(blocks, then))
        return job

    def start(
        self, job: Job, submit: Callable[[], TransferFuture[Any]], brief: bool = True
    ) -> None:
        job.era, job.due_at = self._link.era, brief * (time.monotonic() + _SOON_S)
        try:
            job.future = submit()
        except KvferryError as error:
            self._link.failed(error)
            self.drop(job)
        else:
            job.future.add_done_callback(lambda _: self._ended.append(job))

    def drop(self, job: Job, result: object = None) -> None:
        self._jobs.remove(job)
        self._block_pool.free_blocks(reversed(job.blocks))
        job.then(result)

    def poll(self) -> None:
        while self._ended:
            job = self._ended.popleft()
            assert job.future is not None
            if (error := job.future.exception()) is None:
                self.drop(job, job.future.result())
                continue
            self._link.failed(error)
            if getattr(error, "settled", False):
                self.drop(job)
            else:
                self._unsettled.append(job)
                if job.era == self._link.era:
                    self._link.next_era()
        if self._unsettled:
            fenced = min(self._eras.values())
            for job in [job for job in self._unsettled if job.era < fenced]:
                self._unsettled.remove(job)
                self.drop(job)

    def ranks_moved(self, eras: dict[int, int]) -> None:
        self._eras |= eras

    def will_free_blocks(self) -> bool:
        """Soon enough that vLLM had better wait than preempt."""
        now = time.monotonic()
        due = (job for job in self._jobs if now < job.due_at)
        return any(block.ref_cnt == 1 for job in due for block in job.blocks)
