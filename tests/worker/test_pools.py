"""Closing a pool, and mapping an engine's memory."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from kvferry import InvalidLayout, LimitExceeded, PoolDetached
from kvferry.memory.shared import memory_file
from kvferry.v1.attach_pb2 import AttachRequest, Segment
from kvferry_worker.attach import engine_memory
from kvferry_worker.copy.copier import PATHS, Copier
from kvferry_worker.memory import mappings
from kvferry_worker.memory.pools import count_blocks
from tests.support import wait_until

SIZE = 9 << 20  # This is more than one slice of a mapping.


def is_mapped():
    return "memfd:pool-under-test" in Path("/proc/self/maps").read_text()


def resident_bytes():
    entry = Path("/proc/self/smaps").read_text().partition("memfd:pool-under-test")[2]
    return int(entry.partition("Rss:")[2].split()[0]) << 10


def open_pool(descriptor, path=PATHS[0]):
    segment = Segment(stride=SIZE, length=SIZE)
    request = AttachRequest(pool="engine", memory_id=1, blocks=1, segments=[segment])
    return engine_memory.open_pool(request, [descriptor], Copier(path))


@pytest.fixture
def file():
    yield (descriptor := memory_file("pool-under-test", SIZE))
    os.close(descriptor)


@pytest.fixture
def pool(file):
    yield (pool := open_pool(file))
    pool.close()


def test_closing_waits_for_a_user_of_the_memory_and_refuses_later_ones(pool):
    inside, may_leave, events = threading.Event(), threading.Event(), []

    def use(region):
        inside.set()
        may_leave.wait(30)
        events.append(f"read {len(region.segment_views(0)[0])} bytes")

    def close():
        pool.close()
        events.append("closed")

    user = threading.Thread(target=pool.with_region, args=[use])
    user.start()
    assert inside.wait(30)
    (closer := threading.Thread(target=close)).start()
    wait_until(lambda: pool.region is None)
    with pytest.raises(PoolDetached):
        pool.with_region(events.append)
    closer.join(0.3)  # A close that did not wait would end within this time.
    may_leave.set()
    user.join()
    closer.join()
    assert events == [f"read {SIZE} bytes", "closed"]


@pytest.mark.parametrize("path", PATHS)
def test_closing_unmaps_the_memory_although_its_region_is_still_held(file, path):
    pool = open_pool(file, path)
    stale = pool.region
    stale.segment_views(0)[0][:4] = b"kept"
    assert is_mapped()
    pool.close()
    assert not is_mapped()
    assert os.pread(file, 4, 0) == b"kept"


@pytest.mark.parametrize("kernel", ["recent", "without the advice to populate"])
def test_every_page_is_mapped_ahead_of_use(pool, monkeypatch, kernel):
    if kernel != "recent":
        monkeypatch.setattr(mappings, "_MADV_POPULATE_READ", 9999)
    assert resident_bytes() == 0
    engine_memory.fault_in(pool)
    assert resident_bytes() == SIZE


def test_memory_that_has_no_pages_is_refused(tmp_path):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (5, 14):
        pytest.skip("this kernel reports a missing page only with SIGBUS")
    with (tmp_path / "memory").open("w+b") as file:
        file.truncate(SIZE)
        pool = open_pool(file.fileno())
        file.truncate(0)
    with pytest.raises(InvalidLayout, match="no pages"):
        engine_memory.fault_in(pool)
    pool.close()


def test_the_largest_legal_request_is_decoded_and_a_larger_one_is_not():
    most = int(np.iinfo(np.uint64).max)
    segments = [Segment(buffer=1023, offset=most, stride=most, length=most)] * 65536
    message = AttachRequest(segments=segments, cuda_handles=[bytes(64)] * 1024).SerializeToString()
    assert len(engine_memory.decode_request(message).segments) == 65536
    with pytest.raises(LimitExceeded, match="attach_request_bytes"):
        engine_memory.decode_request(message * 2)


def test_a_pool_of_too_many_blocks_is_refused_with_its_flag():
    with pytest.raises(LimitExceeded, match="smaller --disk-size") as refusal:
        count_blocks("disk", 2 << 40, 4096)
    assert refusal.value.metadata["limit"] == "blocks_per_pool"
