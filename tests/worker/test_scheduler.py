"""The order in which the scheduler runs chunks, and how its jobs end."""

import math
import queue
import threading
import weakref

import pytest

from kvferry import Cancelled, DeadlineExceeded, IoError
from kvferry_worker.threads.scheduler import Job, Scheduler
from tests.support import wait_until


class Harness:
    """Submits jobs of one-byte chunks, each of which blocks until the test lets it through."""

    def __init__(self, threads=1):
        self.scheduler = Scheduler(threads, "test")
        self.entered, self.stopped = queue.Queue(), queue.Queue()
        self.permits = threading.Semaphore(0)

    def submit(self, name, chunks, priority=0):
        def run_chunk(start, length):
            self.entered.put(f"{name}{start}")
            self.permits.acquire()

        job = Job(run_chunk, chunks, 1, priority, math.inf, self.stopped.put)
        self.scheduler.submit(job)
        return job

    def let_through(self, chunks):
        self.permits.release(chunks)
        return [self.entered.get(timeout=10) for _ in range(chunks)]


@pytest.fixture
def harness():
    """Return a scheduler whose one thread is blocked in the first of job a's three chunks."""
    harness = Harness()
    harness.a = harness.submit("a", 3)
    assert harness.entered.get(timeout=10) == "a0"
    return harness


def test_an_urgent_job_overtakes_between_chunks(harness):
    harness.submit("b", 1)
    harness.submit("c", 2, priority=1)
    assert harness.let_through(5) == ["c0", "c1", "a1", "a2", "b0"]


def test_a_jobs_priority_can_be_raised(harness):
    harness.scheduler.raise_priority(harness.submit("b", 1), 1)
    assert harness.let_through(3) == ["b0", "a1", "a2"]


def test_a_job_is_reported_stopped_only_once_its_chunk_has_ended(harness):
    harness.scheduler.stop(harness.a, Cancelled("asked"))
    assert harness.stopped.empty()
    harness.permits.release(3)
    assert harness.stopped.get(timeout=10) is harness.a
    assert (type(harness.a.error), harness.a.done_bytes) == (Cancelled, 1)
    assert harness.entered.empty()


def test_a_queued_job_stops_at_once(harness):
    b = harness.submit("b", 1)
    harness.scheduler.stop(b, Cancelled("asked"))
    assert harness.stopped.get_nowait() is b


def test_a_stop_during_the_last_chunk_is_too_late(harness):
    harness.let_through(2)
    harness.scheduler.stop(harness.a, Cancelled("asked"))
    harness.permits.release()
    assert harness.stopped.get(timeout=10).error is None


def test_the_deadline_is_honoured_between_chunks(harness):
    harness.a.deadline = 0
    harness.permits.release(3)
    assert isinstance(harness.stopped.get(timeout=10).error, DeadlineExceeded)
    assert harness.a.done_bytes == 1


def test_threads_share_one_job():
    harness = Harness(threads=2)
    harness.submit("a", 2)
    assert {harness.entered.get(timeout=10) for _ in range(2)} == {"a0", "a1"}


def test_a_chunk_that_raises_fails_its_job_and_no_other():
    harness = Harness()
    harness.scheduler.submit(Job(lambda *_: 1 / 0, 3, 1, 0, math.inf, harness.stopped.put))
    assert isinstance(harness.stopped.get(timeout=10).error, IoError)
    harness.submit("b", 1)
    assert harness.let_through(1) == ["b0"]


def test_an_idle_thread_holds_no_job_that_ran_out_of_time():
    def run_chunk(start, length):
        raise AssertionError("it was too late to run")

    stopped, held = threading.Event(), weakref.ref(run_chunk)
    Scheduler(1, "test").submit(Job(run_chunk, 1, 1, 0, -1, lambda _: stopped.set()))
    del run_chunk
    assert stopped.wait(30)
    wait_until(lambda: held() is None)


def test_a_job_fails_if_no_thread_can_be_started_and_the_next_gets_one(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    harness = Harness()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job = harness.submit("a", 1)
    assert harness.stopped.get_nowait() is job
    assert (job.error.reason, "cannot start a thread" in str(job.error)) == ("IO_ERROR", True)
    harness.submit("b", 1)
    assert harness.let_through(1) == ["b0"]


def test_a_failure_to_report_a_job_does_not_end_its_thread():
    harness = Harness()
    harness.scheduler.submit(Job(lambda *_: None, 1, 1, 0, math.inf, lambda _: 1 / 0))
    harness.submit("b", 1)
    assert harness.let_through(1) == ["b0"]
