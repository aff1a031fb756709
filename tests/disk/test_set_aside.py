"""The files of earlier formats: their limit, and a kill at any step of moving them."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from kvferry import Format
from kvferry.validation.ids import ID
from kvferry_worker.backends.disk.header import Header
from kvferry_worker.backends.disk.storage import DiskStorage
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory import host
from kvferry_worker.memory.storage import WantedBlocks

SIZE, BLOCK_BYTES = 256 << 10, 4096
FILL = {"old": 1, "new": 2}  # Every byte of a format's blocks has its value.


class Killed(BaseException):
    pass


class Disk:
    """A worker's storage, with its pool if it has a format."""

    def __init__(self, folder, size=SIZE, reset=False):
        configured = Header("g", 0, 1, 0, Format(), [])
        self.storage = DiskStorage(folder, size, configured, Copier(), reset=reset)
        self._memory = host.allocate(BLOCK_BYTES)
        self._block = Copier().staging_blocks(self._memory, BLOCK_BYTES).part(0, 1)

    def use(self, dtype):
        """Change to a format as a worker does, and return how many blocks it has."""
        storage = self.storage
        if storage.format.dtype not in ("", dtype):
            storage.create_pool(BLOCK_BYTES)
            storage.set_aside(storage.format.dtype)
        if not storage.block_bytes:
            storage.bring_back(WantedBlocks(dtype, Format(dtype=dtype), BLOCK_BYTES, None))
        storage.create_pool(BLOCK_BYTES)
        storage.set_format(Format(dtype=dtype), BLOCK_BYTES)
        storage.format = Format(dtype=dtype)
        for block in range(storage.pool.used):
            storage.pool.read_blocks(np.array([block], ID), self._block)
            assert (self._memory == FILL[dtype]).all()
        return storage.pool.used

    def write(self, count):
        self._memory[:] = FILL[self.storage.format.dtype]
        for block in range(count):
            self.storage.pool.write_blocks(self._block, np.array([block], ID), 1)
            self.storage.pool.commit(np.array([block], ID), 1)

    def release(self):
        """Give up the locks as a dead process would."""
        for file in (self.storage.volume.index, self.storage.volume.data):
            if file._descriptor >= 0:
                file.close()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def with_two_formats(folder):
    disk = Disk(folder)
    for dtype, blocks in [("old", 20), ("new", 10)]:
        disk.use(dtype)
        disk.write(blocks)
    return disk


def test_a_kill_at_any_step_of_a_change_loses_nothing_and_mixes_nothing(tmp_path, monkeypatch):
    for last_step in itertools.count():
        folder, steps = tmp_path / str(last_step), itertools.count()
        disk = with_two_formats(folder)

        def or_die(call, steps=steps, last_step=last_step):
            def run(*arguments, **options):
                if next(steps) == last_step:
                    raise Killed
                return call(*arguments, **options)

            return run

        with monkeypatch.context() as patch:
            for owner, name in [(Path, "rename"), (Path, "unlink"), (os, "ftruncate")]:
                patch.setattr(owner, name, or_die(getattr(owner, name)))
            try:
                disk.use("old")
                break
            except Killed:
                assert size_of(folder) <= SIZE
            finally:
                disk.release()
        disk = Disk(folder)
        assert (disk.use("old"), disk.use("new")) == (20, 10)
        disk.release()
    assert last_step >= 7  # Two truncations, four renames and an unlink.


def test_a_change_waits_for_a_deletion_and_so_keeps_the_files_that_it_sets_aside(tmp_path):
    disk, entered, released = with_two_formats(tmp_path), threading.Event(), threading.Event()
    erase_all = disk.storage.volume.set_aside.erase_all

    def erase_slowly():
        entered.set()
        released.wait()
        erase_all()

    disk.storage.volume.set_aside.erase_all = erase_slowly
    with ThreadPoolExecutor(2) as threads:
        deletion = threads.submit(disk.storage.delete_set_aside)
        entered.wait()
        change = threads.submit(disk.use, "old")
        wait([change], 0.2)  # This gives a change that does not wait the time to go wrong.
        released.set()
        assert (deletion.result(), change.result()) == (None, 0)
    assert disk.use("new") == 10


def test_a_smaller_size_takes_its_room_from_the_earlier_format(tmp_path):
    with_two_formats(tmp_path).release()
    disk = Disk(tmp_path, SIZE // 2)
    assert disk.use("new") == 10
    assert size_of(tmp_path) <= SIZE // 2
    assert 0 < disk.use("old") < 20
    disk.release()


@pytest.mark.parametrize("cause", ["reset", "damage"])
def test_a_reset_or_damaged_headers_erase_the_earlier_format(tmp_path, cause):
    with_two_formats(tmp_path).release()
    for path in tmp_path.glob("*@*") if cause == "damage" else ():
        path.write_bytes(b"x" + path.read_bytes()[1:])
    Disk(tmp_path, reset=cause == "reset").release()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.0.data", "g.0.index"]
