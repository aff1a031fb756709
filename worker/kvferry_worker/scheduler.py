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

from kvferry.errors import DeadlineExceeded, IoError, KvferryError, restate

log = logging.getLogger("kvferry.worker")

_IDLE_LIMIT_S = 60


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
        self.on_stopped(self)


class Scheduler:
    def __init__(self, threads: int, name: str) -> None:
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        # Jobs with chunks left to take: by priority, then in order of arrival.
        self._queues: dict[int, OrderedDict[Job, None]] = {}
        self._unstarted = [f"{name}-{index}" for index in range(threads)]

    def submit(self, job: Job) -> None:
        with self._lock:
            while self._unstarted:
                threading.Thread(target=self._run, name=self._unstarted.pop(), daemon=True).start()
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
        except KvferryError as failure:  # its traceback would hold what the step held
            error = restate(failure)
        except Exception as failure:  # a thread that died here would leave its job open for ever
            log.exception("a chunk failed")
            error = IoError(f"a chunk failed: {failure}")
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
