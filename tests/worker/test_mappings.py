"""How a worker maps an engine's shared memory."""

import contextlib
import mmap
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvferry.memory.shared import memory_file
from kvferry_worker.memory import mappings
from kvferry_worker.memory.host import HUGE_PAGE_BYTES
from kvferry_worker.memory.mappings import FileMapping

SIZE = 5 * HUGE_PAGE_BYTES + 123
SHARED_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


@pytest.fixture
def mapped_twice():
    """Yield an engine's mapping of a file, and a worker's after it has asked for huge pages."""
    descriptor = memory_file("mapped-twice", SIZE)
    with mmap.mmap(descriptor, SIZE) as engine:
        engine[HUGE_PAGE_BYTES - 2 : HUGE_PAGE_BYTES + 2] = b"kept"
        with contextlib.closing(FileMapping(descriptor, SIZE)) as worker:
            for start in worker.slice_starts():
                worker.convert_to_huge_pages(start)
                worker.fault_in(start)
            assert os.fstat(descriptor).st_size == SIZE
            yield engine, worker
    os.close(descriptor)


def test_the_memory_keeps_its_bytes_and_stays_shared_to_its_end(mapped_twice):
    engine, worker = mapped_twice
    assert worker[HUGE_PAGE_BYTES - 2 : HUGE_PAGE_BYTES + 2] == b"kept"
    worker[0], engine[SIZE - 1] = 7, 9
    assert (engine[0], worker[SIZE - 1]) == (7, 9)


def test_the_kernel_places_a_file_that_has_huge_pages_already(monkeypatch):
    descriptor = memory_file("as-on-hugetlbfs", SIZE)
    monkeypatch.setattr(os, "fstat", lambda _: SimpleNamespace(st_blksize=1 << 30))
    monkeypatch.setattr(mappings._libc, "mmap", lambda *_: pytest.fail("an address was forced"))
    with contextlib.closing(FileMapping(descriptor, SIZE)) as worker:
        monkeypatch.undo()
        worker.fault_in(0)
        worker[SIZE - 1] = 7
    assert os.pread(descriptor, 1, SIZE - 1) == b"\7"
    os.close(descriptor)


@pytest.mark.skipif(
    LINUX < (6, 7) or not SHARED_HUGE_PAGES.exists() or "[deny]" in SHARED_HUGE_PAGES.read_text(),
    reason="this kernel gives shared memory no huge pages",
)
@pytest.mark.usefixtures("mapped_twice")
def test_the_memory_gets_huge_pages():
    smaps = Path("/proc/self/smaps").read_text()
    huge_kib = re.findall(r"mapped-twice.*?ShmemPmdMapped: +(\d+)", smaps, re.DOTALL)
    assert max(map(int, huge_kib)) >= HUGE_PAGE_BYTES >> 10
