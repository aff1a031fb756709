import math
import queue
import threading
import weakref

import pytest

from kvferry import Cancelled, DeadlineExceeded, IoError
from kvferry_worker.transfers.scheduler import Job, Scheduler
from tests.support import wait_until


class Stage:
    """Jobs of one-byte chunks, each of which waits for the test to let it through."""

    def __init__(self, threads=1):
        self.scheduler = Scheduler(threads, "test")
        self.entered, self.stopped = queue.Queue(), queue.Queue()
        self.gate = threading.Semaphore(0)

    def submit(self, name, chunks, priority=0):
        def step(start, length):
            self.entered.put(f"{name}{start}")
            self.gate.acquire()

        job = Job(step, chunks, 1, priority, math.inf, self.stopped.put)
        self.scheduler.submit(job)
        return job

    def let_through(self, chunks):
        self.gate.release(chunks)
        return [self.entered.get(timeout=10) for _ in range(chunks)]


@pytest.fixture
def stage():
    """One thread, held inside the first of job a's three chunks."""
    stage = Stage()
    stage.a = stage.submit("a", 3)
    assert stage.entered.get(timeout=10) == "a0"
    return stage


def test_an_urgent_job_overtakes_between_chunks(stage):
    stage.submit("b", 1)
    stage.submit("c", 2, priority=1)
    assert stage.let_through(5) == ["c0", "c1", "a1", "a2", "b0"]


def test_a_job_can_be_hurried(stage):
    stage.scheduler.hurry(stage.submit("b", 1), 1)
    assert stage.let_through(3) == ["b0", "a1", "a2"]


def test_a_job_is_reported_stopped_only_once_its_chunk_has_ended(stage):
    stage.scheduler.stop(stage.a, Cancelled("asked"))
    assert stage.stopped.empty()
    stage.gate.release(3)
    assert stage.stopped.get(timeout=10) is stage.a
    assert (type(stage.a.error), stage.a.done_bytes) == (Cancelled, 1)
    assert stage.entered.empty()


def test_a_queued_job_stops_at_once(stage):
    b = stage.submit("b", 1)
    stage.scheduler.stop(b, Cancelled("asked"))
    assert stage.stopped.get_nowait() is b


def test_a_stop_during_the_last_chunk_is_too_late(stage):
    stage.let_through(2)
    stage.scheduler.stop(stage.a, Cancelled("asked"))
    stage.gate.release()
    assert stage.stopped.get(timeout=10).error is None


def test_the_deadline_is_honoured_between_chunks(stage):
    stage.a.deadline = 0
    stage.gate.release(3)
    assert isinstance(stage.stopped.get(timeout=10).error, DeadlineExceeded)
    assert stage.a.done_bytes == 1


def test_threads_share_one_job():
    stage = Stage(threads=2)
    stage.submit("a", 2)
    assert {stage.entered.get(timeout=10) for _ in range(2)} == {"a0", "a1"}


def test_a_chunk_that_raises_fails_its_job_and_no_other():
    stage = Stage()
    stage.scheduler.submit(Job(lambda *_: 1 / 0, 3, 1, 0, math.inf, stage.stopped.put))
    assert isinstance(stage.stopped.get(timeout=10).error, IoError)
    stage.submit("b", 1)
    assert stage.let_through(1) == ["b0"]


def test_an_idle_thread_holds_no_job_that_ran_out_of_time():
    def step(start, length):
        raise AssertionError("it was too late to run")

    stopped, held = threading.Event(), weakref.ref(step)
    Scheduler(1, "test").submit(Job(step, 1, 1, 0, -1, lambda _: stopped.set()))
    del step
    assert stopped.wait(30)
    wait_until(lambda: held() is None)


def test_a_job_fails_if_no_thread_can_be_started_and_the_next_gets_one(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    stage = Stage()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job = stage.submit("a", 1)
    assert stage.stopped.get_nowait() is job
    assert (job.error.reason, "cannot start a thread" in str(job.error)) == ("IO_ERROR", True)
    stage.submit("b", 1)
    assert stage.let_through(1) == ["b0"]


def test_a_failure_to_report_a_job_does_not_end_its_thread():
    stage = Stage()
    stage.scheduler.submit(Job(lambda *_: None, 1, 1, 0, math.inf, lambda _: 1 / 0))
    stage.submit("b", 1)
    assert stage.let_through(1) == ["b0"]
