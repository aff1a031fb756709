"""The executor, given commands that no leader has checked first."""

import asyncio
import logging

import numpy as np
import pytest

from kvferry import Format
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import decode_error
from kvferry.v1 import types_pb2
from kvferry.v1.worker_pb2 import Copy, LocalBlocks
from kvferry.validation.ids import as_ids
from kvferry_worker.backends.interface import Backend, ChunkedPlan
from kvferry_worker.backends.registry import create_backends
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.threads.scheduler import Scheduler
from kvferry_worker.transfers.executor import CopyExecutor

BLOCK = 1 << 20


class Worker:
    """An executor whose device blocks are full of ones and stamped 7. Host blocks are stamped 5."""

    def __init__(self, backends=None):
        self.host = np.zeros(8 * BLOCK, np.uint8)
        memory = {types_pb2.POOL_KIND_DEVICE: self.host + 1, types_pb2.POOL_KIND_HOST: self.host}
        inventory = Inventory(Copier().region, Format(), memory)
        inventory.add(inventory.prepare(Format(), BLOCK))
        self.pools = inventory.pools
        self.pools["device"].set_stamps(as_ids(range(8)), 7)
        self.pools["host"].set_stamps(as_ids(range(8)), 5)
        if backends is None:
            backends = create_backends(WorkerSettings(copy_threads=2), Copier())
        metrics = TransferMetrics("test", logging.getLogger("test"))
        self.executor = CopyExecutor(inventory, backends, Copier(), metrics)

    def copy(self, source, target, expected=7, timeout_s=60):
        command = Copy(
            stamp=9,
            source=LocalBlocks(pool="device", ids=as_ids(source).tobytes()),
            target=LocalBlocks(pool="host", ids=as_ids(target).tobytes()),
            source_stamps=np.full(len(source), expected, np.uint64).tobytes(),
            timeout_s=timeout_s,
        )

        async def run():
            notices = asyncio.Queue()
            self.executor.start(command, None, notices.put_nowait)
            return (await asyncio.wait_for(notices.get(), 30)).report

        return asyncio.run(run())

    def host_stamps(self):
        (page,) = self.pools["host"].label_pages()
        return np.frombuffer(page.stamps, np.uint64).tolist()


def test_the_worker_finishes_an_empty_copy_and_warns(caplog):
    report = Worker().copy([], [])
    assert not report.HasField("error")
    assert report.bytes == 0
    assert "empty transfer" in caplog.text


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (3, 2)])
def test_the_worker_checks_the_block_counts_itself(counts):
    worker = Worker()
    error = decode_error(worker.copy(range(counts[0]), range(counts[1])).error)
    assert (error.reason, error.source_count, error.target_count) == ("COUNT_MISMATCH", *counts)
    assert worker.host_stamps() == [5] * 8
    assert not worker.host.any()


def test_a_finished_copy_labels_its_targets():
    worker = Worker()
    assert worker.copy([0, 0], [1, 3]).bytes == 2 * BLOCK
    assert worker.host_stamps() == [5, 9, 5, 9, 5, 5, 5, 5]
    assert worker.host.reshape(8, -1).sum(axis=1).tolist() == [0, BLOCK, 0, BLOCK, 0, 0, 0, 0]


def test_a_copy_that_stops_leaves_its_targets_without_labels():
    worker = Worker()
    assert worker.copy([0], [1], timeout_s=-1).error.reason == types_pb2.REASON_DEADLINE_EXCEEDED
    assert worker.host_stamps() == [5, 0, 5, 5, 5, 5, 5, 5]


def test_a_source_with_another_stamp_is_not_served():
    worker = Worker()
    assert worker.copy([0], [1], expected=8).error.reason == types_pb2.REASON_BLOCK_EMPTY
    assert not worker.host.any()


def test_an_id_outside_the_pool_is_refused():
    assert Worker().copy([0], [8]).error.reason == types_pb2.REASON_BLOCK_OUT_OF_RANGE


@pytest.mark.parametrize("step", ["check_stamps", "clear_stamps", "set_stamps"])
def test_an_unexpected_exception_ends_the_copy_with_an_error(monkeypatch, step):
    def fail(*_):
        raise MemoryError

    worker = Worker()
    for pool in worker.pools.values():
        # Without this, clearing the stamps at the start of the copy would call `set_stamps` too.
        monkeypatch.setattr(pool, "clear_stamps", lambda _: None)
        monkeypatch.setattr(pool, step, fail)
    error = decode_error(worker.copy([0], [1]).error)
    assert (error.reason, "MemoryError" in str(error), len(worker.executor)) == (
        "IO_ERROR",
        True,
        0,
    )


def test_a_new_backend_needs_only_to_accept_and_to_plan():
    chunks, closed = [], []

    class RecordingBackend(Backend):
        def accepts(self, copy):
            return True

        def plan(self, copy):
            return ChunkedPlan(
                run_chunk=lambda start, length: chunks.append((start, length)),
                chunk_bytes=BLOCK,
                scheduler=Scheduler(1, "test"),
                close=lambda: closed.append(True),
            )

    worker = Worker([RecordingBackend(WorkerSettings(), Copier())])
    assert worker.copy([0, 1], [2, 3]).bytes == 2 * BLOCK
    assert (chunks, closed) == ([(0, BLOCK), (BLOCK, BLOCK)], [True])
    assert worker.host_stamps() == [5, 5, 9, 9, 5, 5, 5, 5]


def test_a_copy_that_no_backend_accepts_is_reported_as_unsupported():
    error = decode_error(Worker(backends=[]).copy([0], [1]).error)
    assert (error.reason, "device_to_host" in str(error)) == ("UNSUPPORTED", True)
