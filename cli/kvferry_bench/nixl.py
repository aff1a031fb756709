"""NIXL as a baseline: within a process, to a file, and to another over TCP. No checksums."""

import importlib
import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvferry_bench.figures import Shape
from kvferry_worker.memory.host import allocate

# Loopback alone, and the segment size at which it is fastest.
_UCX = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
}


def installed() -> bool:
    return importlib.util.find_spec("nixl") is not None


class _Side:
    """An agent with a pool of random bytes."""

    _transports = "tcp"

    def __init__(self, backend: str, size: int, **options: int) -> None:
        os.environ.update(_UCX, UCX_TLS=self._transports, NIXL_LOG_LEVEL="ERROR")
        nixl = importlib.import_module("nixl")
        options = {"enable_prog_thread": False, "enable_listen_thread": False} | options
        config = nixl.nixl_agent_config(backends=[backend], **options)
        self.agent = nixl.nixl_agent(secrets.token_hex(8), config)
        self.random = np.random.default_rng(0)
        self.memory = allocate(size)
        self.memory.view(np.uint64)[:] = self.random.bit_generator.random_raw(size // 8)
        self.address = self.memory.ctypes.data
        self.registered = [self.agent.register_memory([(self.address, size, 0, "")], "DRAM")]


class _Baseline(_Side):
    def __init__(self, backend: str, shape: Shape, blocks: int, count: int, **options: int) -> None:
        super().__init__(backend, blocks * shape.block_bytes, **options)
        self._shape, self._blocks, self._count = shape, blocks, count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for registered in self.registered:
            self.agent.deregister_memory(registered)

    def _anywhere(self) -> NDArray[np.int64]:
        return self.random.choice(self._blocks, (self._count, 1), False)

    def _in_memory(self, address: int, pieces: int) -> Any:
        length = self._shape.block_bytes // pieces
        starts = (self._anywhere() + np.arange(pieces) * self._blocks) * length
        return self._list(address + starts, length, 0, "DRAM")

    def _in_slots(self, address: int, pieces: int, device: int, kind: str) -> Any:
        """Blocks that lie whole, named in as many pieces as at the other end."""
        length = self._shape.block_bytes // pieces
        starts = (self._anywhere() * pieces + np.arange(pieces)) * length
        return self._list(address + starts, length, device, kind)

    def _list(self, starts: NDArray[np.int64], length: int, device: int, kind: str) -> Any:
        rows = np.stack(np.broadcast_arrays(starts.ravel(), length, device), axis=1)
        return self.agent.get_xfer_descs(rows.astype(np.uint64), kind)

    def _rate(self, operation: str, ours: Any, theirs: Any, other: str) -> float:
        """In GB/s, of "WRITE" or "READ". The lists of pieces are made before the clock starts."""
        started = time.perf_counter()
        handle = self.agent.initialize_xfer(operation, ours, theirs, other)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        took_s = time.perf_counter() - started
        self.agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")
        return self._count * self._shape.block_bytes / took_s / 1e9


class NixlMemory(_Baseline):
    """Two pools in one process: one in segments, and one of whole blocks."""

    _transports = "all"

    def __init__(self, shape: Shape, blocks: int, count: int, threads: int) -> None:
        super().__init__("UCX", shape, blocks, count, num_threads=threads)
        self._host = allocate(size := len(self.memory))
        place = self._host.ctypes.data, size, 0, ""
        self.registered.append(self.agent.register_memory([place], "DRAM"))

    def rate(self, to_host: bool) -> float:
        pieces = self._shape.segments
        device = self._in_memory(self.address, pieces)
        host = self._in_slots(self._host.ctypes.data, pieces, 0, "DRAM")
        return self._rate("WRITE" if to_host else "READ", device, host, self.agent.name)


class NixlPosix(_Baseline):
    """A pool in memory and one in a file, whose blocks NIXL moves whole or as segments."""

    def __init__(self, path: Path, shape: Shape, blocks: int, count: int) -> None:
        super().__init__("POSIX", shape, blocks, count)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(self._file, 0, size := len(self.memory))
        for start in range(0, size, 64 << 20):  # the first write to a file is slow for anyone
            os.pwrite(self._file, self.memory[start : start + (64 << 20)].data, start)
        self.registered.append(self.agent.register_memory([(0, size, self._file, "")], "FILE"))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        os.close(self._file)

    def rate(self, operation: str, segmented: bool) -> float:
        pieces = self._shape.segments if segmented else 1
        ends = self._in_memory(self.address, pieces), self._in_slots(0, pieces, self._file, "FILE")
        return self._rate(operation, *ends, self.agent.name)


class NixlTcp(_Baseline):
    """Pools in two processes, with segments at both ends."""

    def __init__(self, shape: Shape, blocks: int, count: int) -> None:
        super().__init__("UCX", shape, blocks, count)
        command = [sys.executable, "-P", "-m", __name__, str(len(self.memory))]
        self._peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._peer.stdout is not None
        address, metadata = self._peer.stdout.readline().split()
        self._peer_address = int(address)
        self._peer_name = self.agent.add_remote_agent(bytes.fromhex(metadata.decode()))
        self._peer.send_signal(signal.SIGSTOP)

    def __exit__(self, *_: object) -> None:
        self._peer.send_signal(signal.SIGCONT)
        self.agent.remove_remote_agent(self._peer_name)
        super().__exit__()
        self._peer.communicate()

    def rate(self, operation: str) -> float:
        addresses = self.address, self._peer_address
        ours, theirs = (self._in_memory(address, self._shape.segments) for address in addresses)
        self._peer.send_signal(signal.SIGCONT)
        try:
            return self._rate(operation, ours, theirs, self._peer_name)
        finally:
            self._peer.send_signal(signal.SIGSTOP)  # it spins, and would slow the other contenders


if __name__ == "__main__":
    side = _Side("UCX", int(sys.argv[1]), enable_prog_thread=True)
    print(side.address, side.agent.get_agent_metadata().hex(), flush=True)
    sys.stdin.read()
