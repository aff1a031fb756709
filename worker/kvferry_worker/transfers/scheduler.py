"""Threads that work through jobs a chunk at a time, always on the most urgent.

Between chunks a job can be stopped, run out of time, or be overtaken. Its `on_stopped` is called
once, and only when no thread is inside it any more.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.errors import DeadlineExceeded, IoError, KvferryError, clone_error
from kvferry_worker.threads import NoThread, start_thread

log = logging.getLogger("kvferry.worker")

_IDLE_LIMIT_S = 60


def as_kvferry_error(failure: BaseException) -> KvferryError:
    """Return the error to report for a copy that raised `failure`, and log an unexpected one.

    The error is new, since the traceback of `failure` holds whatever the copy had in hand.
    """
    if isinstance(failure, KvferryError):
        return clone_error(failure)
    log.error("a copy failed unexpectedly", exc_info=failure)
    return IoError(f"the copy failed: {failure!r}")


@dataclass(eq=False, slots=True)
class Job:
    """`step(start, length)` moves one chunk of `total_bytes`. Chunks may run side by side."""

    step: Callable[[int, int], None]
    total_bytes: int
    chunk_bytes: int
    priority: int
    deadline: float
    on_stopped: Callable[["Job"], object]
    error: KvferryError | None = None
    done_bytes: int = 0
    taken_bytes: int = 0
    threads_inside: int = 0

    def end(self) -> None:
        del self.step  # it may hold memory, and whatever holds this job
        try:
            self.on_stopped(self)
        except Exception:  # A thread that died here would leave the jobs behind this one waiting.
            log.exception("the end of a job could not be reported")


class Scheduler:
    """Owns a queue of jobs by priority, and threads that start when the first job comes."""

    def __init__(self, threads: int, name: str) -> None:
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        # Jobs with chunks left to take: by priority, then in order of arrival.
        self._queues: dict[int, OrderedDict[Job, None]] = {}
        self._threads = threads
        self._unstarted = [f"{name}-{index}" for index in range(threads)]

    def submit(self, job: Job) -> None:
        """Queue the job. It fails at once if no thread is running and none can be started."""
        with self._lock:
            try:
                while self._unstarted:
                    start_thread(self._unstarted[-1], self._run)
                    self._unstarted.pop()
            except NoThread as error:
                if len(self._unstarted) == self._threads:
                    job.error = clone_error(error)
                    job.end()
                    return
            self._enqueue(job)
            self._work.notify(-(-job.total_bytes // job.chunk_bytes))

    def hurry(self, job: Job, priority: int) -> None:
        with self._lock:
            if self._dequeue(job):
                job.priority = priority
                self._enqueue(job)

    def stop(self, job: Job, error: KvferryError) -> None:
        """Too late, and so no error, if its last chunk has been taken."""
        with self._lock:
            self._halt(job, error)

    def _run(self) -> None:
        while chunk := self._take_chunk():
            self._run_chunk(*chunk)
            del chunk

    def _take_chunk(self) -> tuple[Job, int, int] | None:
        """None ends the thread. It is started again with the next job."""
        with self._lock:
            if (job := self._work.wait_for(self._most_urgent, _IDLE_LIMIT_S)) is None:
                self._unstarted.append(threading.current_thread().name)
                return None
            start = job.taken_bytes
            job.taken_bytes = min(start + job.chunk_bytes, job.total_bytes)
            job.threads_inside += 1
            if job.taken_bytes == job.total_bytes:
                self._dequeue(job)
            return job, start, job.taken_bytes - start

    def _most_urgent(self) -> Job | None:
        """Apart from the wait, so that no idle thread holds a job, and the memory behind it."""
        while self._queues:
            job = next(iter(self._queues[max(self._queues)]))
            if time.monotonic() < job.deadline:
                return job
            self._halt(job, DeadlineExceeded("the deadline passed during the copy"))
        return None

    def _run_chunk(self, job: Job, start: int, length: int) -> None:
        error = None
        try:
            job.step(start, length)
        except Exception as failure:  # noqa: BLE001 - or the job would stay open for ever
            error = as_kvferry_error(failure)
        with self._lock:
            job.threads_inside -= 1
            if error is None:
                job.done_bytes += length
            else:
                job.error = job.error or error
                self._dequeue(job)
            if not job.threads_inside and (job.error or job.done_bytes == job.total_bytes):
                job.end()

    def _halt(self, job: Job, error: KvferryError) -> None:
        if self._dequeue(job):
            job.error = error
            if not job.threads_inside:
                job.end()

    def _enqueue(self, job: Job) -> None:
        self._queues.setdefault(job.priority, OrderedDict())[job] = None

    def _dequeue(self, job: Job) -> bool:
        queue = self._queues.get(job.priority)
        if queue is None or job not in queue:
            return False
        del queue[job]
        if not queue:
            del self._queues[job.priority]
        return True
