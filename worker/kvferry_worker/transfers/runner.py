"""Picks the backend for a copy, and runs that backend's plan."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from kvferry.errors import Cancelled, KvferryError, Unsupported, clone_error
from kvferry_worker.backends.interface import (
    Backend,
    ChunkedPlan,
    CopySpec,
    OnDone,
    Plan,
    StreamedPlan,
)
from kvferry_worker.threads.scheduler import Job, Scheduler


class CopyHandle(Protocol):
    """Controls a copy that has started. Only the event loop calls it."""

    def stop(self, error: KvferryError) -> None:
        """Ask the copy to end with `error`. A copy that is nearly done may still succeed."""

    def raise_priority(self, priority: int) -> None:
        """Run the rest of the copy at this priority."""


class CopyRunner:
    """Starts each copy on the backend that accepts it. Only the event loop calls it."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends

    def has_backend_for(self, copy: CopySpec) -> bool:
        return any(backend.accepts(copy) for backend in self._backends)

    def start(self, copy: CopySpec, on_done: OnDone) -> CopyHandle | None:
        """Start a copy. Return None if it was so small that `on_done` has already been called.

        If this raises, nothing is running and `on_done` will not be called.
        """
        for backend in self._backends:
            if backend.accepts(copy):
                return self.start_plan(copy, backend.plan(copy), on_done)
        raise Unsupported(f"this worker has no backend for a copy of the kind {copy.route}")

    def start_plan(self, copy: CopySpec, plan: Plan, on_done: OnDone) -> CopyHandle | None:
        """Do what `start` does, with a plan that has already been made."""
        if not isinstance(plan, ChunkedPlan):
            plan.start(on_done, self.run)
            return _StreamedCopy(plan)
        if plan.scheduler is not None:
            return _ScheduledCopy(copy, plan, plan.scheduler, on_done)
        try:
            plan.run_chunk(0, copy.total_bytes)
        finally:
            if plan.close:
                plan.close()
        on_done(None, copy.total_bytes)
        return None

    async def run(self, copy: CopySpec) -> None:
        """Run a copy to its end, and raise its error if it fails.

        If the caller is cancelled, this stops the copy and still waits until it has stopped.
        """
        outcome: asyncio.Future[KvferryError | None] = asyncio.Future()
        handle = self.start(copy, lambda error, _: outcome.set_result(error))
        try:
            await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if handle:
                handle.stop(Cancelled("the copy that this one was part of was stopped"))
            await asyncio.shield(outcome)
            raise
        if error := outcome.result():
            # Raising `error` itself would make a cycle: its traceback would hold this frame.
            raise clone_error(error)


class _ScheduledCopy:
    """A chunked plan, submitted as a job to its scheduler's threads."""

    def __init__(
        self, copy: CopySpec, plan: ChunkedPlan, scheduler: Scheduler, on_done: OnDone
    ) -> None:
        loop, close = asyncio.get_running_loop(), plan.close

        def close_and_report(error: KvferryError | None, moved_bytes: int) -> None:
            if close:
                close()
            on_done(error, moved_bytes)

        def on_ended(job: Job) -> None:
            loop.call_soon_threadsafe(close_and_report, job.error, job.done_bytes)

        self._scheduler = scheduler
        self._stop_running_chunks = plan.stop
        self._job = Job(
            plan.run_chunk,
            copy.total_bytes,
            plan.chunk_bytes,
            copy.priority,
            copy.deadline,
            on_ended,
        )
        scheduler.submit(self._job)

    def stop(self, error: KvferryError) -> None:
        self._scheduler.stop(self._job, error)
        if self._stop_running_chunks:
            self._stop_running_chunks(error)

    def raise_priority(self, priority: int) -> None:
        self._scheduler.raise_priority(self._job, priority)


class _StreamedCopy:
    """A streamed plan that has been started."""

    def __init__(self, plan: StreamedPlan) -> None:
        self._plan = plan

    def stop(self, error: KvferryError) -> None:
        self._plan.stop(error)

    def raise_priority(self, priority: int) -> None:
        """Do nothing, since the other end sets the pace and the copy waits in no queue."""
