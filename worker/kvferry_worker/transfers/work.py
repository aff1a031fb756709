"""The ways in which a plan's bytes get moved. Each calls `finish` once, when it has stopped."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from kvferry.errors import Cancelled, IoError, KvferryError, clone_error
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.plan import Plan
from kvferry_worker.transfers.scheduler import Job, Scheduler, as_kvferry_error

Finish = Callable[[KvferryError | None, int], None]  # with the error, and the bytes moved


class Work(Protocol):
    def stop(self, error: KvferryError) -> None: ...

    def hurry(self, priority: int) -> None: ...


class ThreadWork:
    """Chunks on a scheduler's threads."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: Plan,
        step: Callable[[int, int], None],
        chunk_bytes: int,
        finish: Finish,
    ) -> None:
        loop = asyncio.get_running_loop()

        def on_stopped(job: Job) -> None:
            loop.call_soon_threadsafe(finish, job.error, job.done_bytes)

        job = Job(step, plan.total_bytes, chunk_bytes, plan.priority, plan.deadline, on_stopped)
        self.stop = partial(scheduler.stop, job)
        self.hurry = partial(scheduler.hurry, job)
        scheduler.submit(job)


def by_blocks(
    scheduler: Scheduler, plan: Plan, move: Callable[[int, int], None], count: int, finish: Finish
) -> Work:
    """`move(first, count)` gets whole blocks. A target on disk is committed after the last."""
    end = plan.target
    assert end is not None
    block_bytes, chunks_left = (
        end.pool.block_bytes,
        itertools.count((len(end.ids) - 1) // count, -1),
    )

    def step(start: int, length: int) -> None:
        move(start // block_bytes, length // block_bytes)
        if next(chunks_left) == 0 and isinstance(end.pool, DiskPool):
            end.pool.commit(end.ids, plan.stamp)

    return ThreadWork(scheduler, plan, step, count * block_bytes, finish)


async def see_through(start: Callable[[Finish], Work | None]) -> None:
    """Do some work within a coroutine. Even a cancelled one is left only once that has stopped."""
    stopped: asyncio.Future[KvferryError | None] = asyncio.Future()
    work = start(lambda error, _: stopped.set_result(error))
    try:
        await asyncio.shield(stopped)
    except asyncio.CancelledError:
        if work:
            work.stop(Cancelled("its stream was stopped"))
        await asyncio.shield(stopped)
        raise
    if error := stopped.result():
        raise clone_error(error)  # A new one, since its traceback will hold this frame and `error`.


class StreamWork:
    """A coroutine on the event loop, paced by the caller at its other end."""

    def __init__(
        self, run: Callable[[Callable[[int], None]], Coroutine[Any, Any, None]], finish: Finish
    ) -> None:
        """`run` is given a function to call with the bytes that it has moved so far."""
        self._error: KvferryError | None = None
        self._moved_bytes = 0
        self._finish = finish
        task = asyncio.create_task(run(partial(setattr, self, "_moved_bytes")))
        task.add_done_callback(self._end)
        self._task: asyncio.Task[None] | None = task  # until it has ended

    def stop(self, error: KvferryError) -> None:
        if self._task and self._error is None:
            self._error = error
            self._task.cancel()

    def hurry(self, priority: int) -> None:
        """It waits in no queue."""

    def _end(self, task: asyncio.Task[None]) -> None:
        # The task holds its exception, whose traceback holds this object and the stream's buffers.
        self._task = None
        error: KvferryError | None = None
        if task.cancelled():
            error = self._error or IoError("the stream to the leader was closed")
        elif failure := task.exception():
            error = as_kvferry_error(failure)
        self._finish(error, self._moved_bytes)
