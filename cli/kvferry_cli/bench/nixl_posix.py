"""The baseline for disks: NIXL's POSIX back end, with direct I/O and no checksums."""

import importlib
import importlib.util
import os
import secrets
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvferry_cli.bench.figures import Shape
from kvferry_worker.memory import allocate


def installed() -> bool:
    return all(map(importlib.util.find_spec, ("nixl", "torch")))


class NixlPosix:
    """A pool in memory and one in a file, whose blocks NIXL moves whole or as segments."""

    def __init__(self, path: Path, shape: Shape, blocks: int, count: int) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        nixl = importlib.import_module("nixl")
        options = {"enable_prog_thread": False, "enable_listen_thread": False}
        config = nixl.nixl_agent_config(backends=["POSIX"], **options)
        self._agent = nixl.nixl_agent(secrets.token_hex(8), config)
        self._shape, self._blocks, self._count = shape, blocks, count
        self._random = np.random.default_rng(0)
        self._memory = allocate(size := blocks * shape.block_bytes)
        self._memory.view(np.uint64)[:] = self._random.bit_generator.random_raw(size // 8)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(self._file, 0, size)
        for start in range(0, size, 64 << 20):  # the first write to a file is slow for anyone
            os.pwrite(self._file, self._memory[start : start + (64 << 20)].data, start)
        self._registered = [
            self._agent.register_memory([(self._memory.ctypes.data, size, 0, "")], "DRAM"),
            self._agent.register_memory([(0, size, self._file, "")], "FILE"),
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for registered in self._registered:
            self._agent.deregister_memory(registered)
        os.close(self._file)

    def rate(self, operation: str, segmented: bool) -> float:
        """In GB/s, of "WRITE" or "READ". The lists of pieces are made before the clock starts."""
        pieces = self._shape.segments if segmented else 1
        length = self._shape.block_bytes // pieces
        ours, theirs = (self._random.choice(self._blocks, self._count, False) for _ in range(2))
        in_memory = (ours[:, None] + np.arange(pieces) * self._blocks) * length
        in_file = (theirs[:, None] * pieces + np.arange(pieces)) * length
        ends = (
            self._list(self._memory.ctypes.data + in_memory, length, 0, "DRAM"),
            self._list(in_file, length, self._file, "FILE"),
        )
        started = time.perf_counter()
        handle = self._agent.initialize_xfer(operation, *ends, self._agent.name)
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        took_s = time.perf_counter() - started
        self._agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")
        return self._count * self._shape.block_bytes / took_s / 1e9

    def _list(self, starts: NDArray[np.int64], length: int, device: int, kind: str) -> Any:
        rows = np.stack(np.broadcast_arrays(starts.ravel(), length, device), axis=1)
        return self._agent.get_xfer_descs(rows.astype(np.uint64), kind)
