"""A pool of threads that runs jobs one chunk at a time, always from the most urgent job.

A job can be stopped, miss its deadline or be overtaken only between chunks. For example, if job A
has three chunks and the more urgent job B arrives during the first, a single thread runs A0, then
all of B, then A1 and A2.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.errors import DeadlineExceeded, KvferryError, clone_error
from kvferry_worker.errors import as_kvferry_error
from kvferry_worker.threads.spawn import ThreadStartError, start_thread

log = logging.getLogger("kvferry.worker")

_THREAD_IDLE_TIMEOUT_S = 60


@dataclass(eq=False, slots=True)
class Job:
    """A range of bytes that a scheduler processes in chunks, and the progress so far.

    `run_chunk(start, length)` may run on several threads at once. `on_ended` is called exactly
    once, when the job has finished or failed and none of its chunks is running. It is called with
    the scheduler's lock held, on any thread.
    """

    run_chunk: Callable[[int, int], None]
    total_bytes: int
    chunk_bytes: int
    priority: int  # A higher number runs first.
    deadline: float  # This is on the clock of `time.monotonic`.
    on_ended: Callable[["Job"], object]
    error: KvferryError | None = None
    done_bytes: int = 0
    started_bytes: int = 0
    running_chunks: int = 0

    def end(self) -> None:
        """Call `on_ended`. Only the scheduler calls this."""
        # The callback may keep memory alive, or refer back to this job and so form a cycle.
        del self.run_chunk
        try:
            self.on_ended(self)
        except Exception:  # A thread that died here would leave the other jobs waiting.
            log.exception("the end of a job could not be reported")


class Scheduler:
    """Owns a priority queue of jobs, and the threads that run their chunks. It is thread-safe.

    The threads start when a job is submitted and exit after a minute without work, so an unused
    scheduler costs nothing and needs no closing.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        # Jobs that have chunks left to start: by priority, and then in order of arrival.
        self._queues: dict[int, OrderedDict[Job, None]] = {}
        self._thread_count = threads
        self._unstarted_threads = [f"{name}-{index}" for index in range(threads)]

    def submit(self, job: Job) -> None:
        """Queue the job. It fails at once if no thread is running and none can be started."""
        with self._lock:
            try:
                while self._unstarted_threads:
                    start_thread(self._unstarted_threads[-1], self._thread_main)
                    self._unstarted_threads.pop()
            except ThreadStartError as error:
                if len(self._unstarted_threads) == self._thread_count:
                    job.error = clone_error(error)
                    job.end()
                    return
            self._enqueue(job)
            chunk_count = -(-job.total_bytes // job.chunk_bytes)
            self._has_work.notify(chunk_count)

    def raise_priority(self, job: Job, priority: int) -> None:
        """Move the job's remaining chunks to the back of the queue for `priority`."""
        with self._lock:
            if self._dequeue(job):
                job.priority = priority
                self._enqueue(job)

    def stop(self, job: Job, error: KvferryError) -> None:
        """Fail the job with `error`, unless its last chunk has already started."""
        with self._lock:
            self._fail(job, error)

    def _thread_main(self) -> None:
        while chunk := self._take_chunk():
            self._run_chunk(*chunk)
            del chunk  # An idle thread must not keep its last job's memory alive.

    def _take_chunk(self) -> tuple[Job, int, int] | None:
        """Wait for the next chunk, and return its job, start and length.

        Return None if the thread has been idle for so long that it should exit. The next `submit`
        starts it again.
        """
        with self._lock:
            job = self._has_work.wait_for(self._most_urgent_job, _THREAD_IDLE_TIMEOUT_S)
            if job is None:
                self._unstarted_threads.append(threading.current_thread().name)
                return None
            start = job.started_bytes
            job.started_bytes = min(start + job.chunk_bytes, job.total_bytes)
            job.running_chunks += 1
            if job.started_bytes == job.total_bytes:
                self._dequeue(job)
            return job, start, job.started_bytes - start

    def _most_urgent_job(self) -> Job | None:
        """Return the job to run next, and fail any job ahead of it whose deadline has passed.

        This is a function of its own so that a waiting thread has no local that refers to a job,
        which would keep that job's memory alive.
        """
        while self._queues:
            job = next(iter(self._queues[max(self._queues)]))
            if time.monotonic() < job.deadline:
                return job
            self._fail(job, DeadlineExceeded("the deadline passed during the copy"))
        return None

    def _run_chunk(self, job: Job, start: int, length: int) -> None:
        error = None
        try:
            job.run_chunk(start, length)
        except Exception as failure:  # noqa: BLE001 - otherwise the job would never end
            error = as_kvferry_error(failure)
        with self._lock:
            job.running_chunks -= 1
            if error is None:
                job.done_bytes += length
            else:
                job.error = job.error or error
                self._dequeue(job)
            if not job.running_chunks and (job.error or job.done_bytes == job.total_bytes):
                job.end()

    def _fail(self, job: Job, error: KvferryError) -> None:
        if self._dequeue(job):
            job.error = error
            if not job.running_chunks:
                job.end()

    def _enqueue(self, job: Job) -> None:
        self._queues.setdefault(job.priority, OrderedDict())[job] = None

    def _dequeue(self, job: Job) -> bool:
        """Remove the job from its queue, and return whether it was queued."""
        queue = self._queues.get(job.priority)
        if queue is None or job not in queue:
            return False
        del queue[job]
        if not queue:
            del self._queues[job.priority]
        return True
