"""NIXL as a baseline: within a process, to and from a file, and between processes over TCP.

Unlike kvferry, NIXL computes no checksums.
"""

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

from kvferry_bench.measurement.shapes import Shape
from kvferry_worker.memory.host import allocate

# These keep UCX on the loopback interface, with the segment size at which it measured fastest.
_UCX_ENVIRONMENT = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
}
_INITIAL_WRITE_BYTES = 64 << 20


def is_installed() -> bool:
    return importlib.util.find_spec("nixl") is not None


class _Endpoint:
    """A NIXL agent, and a pool of `size` random bytes that is registered with it."""

    _ucx_transports = "tcp"

    def __init__(self, backend: str, size: int, **options: int) -> None:
        os.environ.update(_UCX_ENVIRONMENT, UCX_TLS=self._ucx_transports, NIXL_LOG_LEVEL="ERROR")
        nixl = importlib.import_module("nixl")
        options = {"enable_prog_thread": False, "enable_listen_thread": False} | options
        config = nixl.nixl_agent_config(backends=[backend], **options)
        self.agent = nixl.nixl_agent(secrets.token_hex(8), config)
        self.random = np.random.default_rng(0)
        self.memory = allocate(size)
        self.memory.view(np.uint64)[:] = self.random.bit_generator.random_raw(size // 8)
        self.address = self.memory.ctypes.data
        self.registrations = [self.agent.register_memory([(self.address, size, 0, "")], "DRAM")]


class _NixlBaseline(_Endpoint):
    """An endpoint that times transfers of `transfer_blocks` random blocks out of `pool_blocks`."""

    def __init__(
        self, backend: str, shape: Shape, pool_blocks: int, transfer_blocks: int, **options: int
    ) -> None:
        super().__init__(backend, pool_blocks * shape.block_bytes, **options)
        self._shape = shape
        self._pool_blocks = pool_blocks
        self._transfer_blocks = transfer_blocks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for registration in self.registrations:
            self.agent.deregister_memory(registration)

    def _random_ids(self) -> NDArray[np.int64]:
        """Return distinct block ids as a column, so that they broadcast against a row of pieces."""
        return self.random.choice(self._pool_blocks, (self._transfer_blocks, 1), replace=False)

    def _segmented_blocks(self, address: int, pieces: int) -> Any:
        """Return descriptors for random blocks of a pool that is laid out as [piece][block]."""
        length = self._shape.block_bytes // pieces
        offsets = (self._random_ids() + np.arange(pieces) * self._pool_blocks) * length
        return self._descriptors(address + offsets, length, 0, "DRAM")

    def _contiguous_blocks(self, address: int, pieces: int, device: int, memory_type: str) -> Any:
        """Return descriptors for random blocks of a pool that is laid out as [block][piece].

        Each block is contiguous, but is listed in pieces to match the other end of the transfer.
        """
        length = self._shape.block_bytes // pieces
        offsets = (self._random_ids() * pieces + np.arange(pieces)) * length
        return self._descriptors(address + offsets, length, device, memory_type)

    def _descriptors(
        self, addresses: NDArray[np.int64], length: int, device: int, memory_type: str
    ) -> Any:
        rows = np.stack(np.broadcast_arrays(addresses.ravel(), length, device), axis=1)
        return self.agent.get_xfer_descs(rows.astype(np.uint64), memory_type)

    def _time_transfer(self, operation: str, local: Any, remote: Any, remote_agent: str) -> float:
        """Run a "READ" or a "WRITE" and return its bandwidth in GB/s.

        The descriptor lists are already built, so NIXL is not charged for building them.
        """
        started = time.perf_counter()
        handle = self.agent.initialize_xfer(operation, local, remote, remote_agent)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        elapsed_s = time.perf_counter() - started
        self.agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended in state {state}, not DONE")
        return self._transfer_blocks * self._shape.block_bytes / elapsed_s / 1e9


class NixlMemory(_NixlBaseline):
    """Copies between a segmented device pool and a host pool of whole blocks, in one process."""

    _ucx_transports = "all"

    def __init__(self, shape: Shape, pool_blocks: int, transfer_blocks: int, threads: int) -> None:
        super().__init__("UCX", shape, pool_blocks, transfer_blocks, num_threads=threads)
        self._host = allocate(len(self.memory))
        region = self._host.ctypes.data, len(self._host), 0, ""
        self.registrations.append(self.agent.register_memory([region], "DRAM"))

    def bandwidth(self, to_host: bool) -> float:
        """Run one transfer and return its bandwidth in GB/s."""
        pieces = self._shape.segments
        device = self._segmented_blocks(self.address, pieces)
        host = self._contiguous_blocks(self._host.ctypes.data, pieces, 0, "DRAM")
        return self._time_transfer("WRITE" if to_host else "READ", device, host, self.agent.name)


class NixlPosix(_NixlBaseline):
    """Copies between a pool in memory and a pool in a file, with direct I/O."""

    def __init__(self, path: Path, shape: Shape, pool_blocks: int, transfer_blocks: int) -> None:
        super().__init__("POSIX", shape, pool_blocks, transfer_blocks)
        size = len(self.memory)
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(self.descriptor, 0, size)
        # The first write to each part of a file is slow for any program, so it is not timed.
        for start in range(0, size, _INITIAL_WRITE_BYTES):
            os.pwrite(
                self.descriptor, self.memory[start : start + _INITIAL_WRITE_BYTES].data, start
            )
        self.registrations.append(
            self.agent.register_memory([(0, size, self.descriptor, "")], "FILE")
        )

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        os.close(self.descriptor)

    def bandwidth(self, operation: str, segmented: bool) -> float:
        """Run one "READ" or "WRITE" of the file and return its bandwidth in GB/s.

        The blocks in memory are `segmented` as in a device pool, or else whole as in a host pool.
        """
        pieces = self._shape.segments if segmented else 1
        in_memory = self._segmented_blocks(self.address, pieces)
        in_file = self._contiguous_blocks(0, pieces, self.descriptor, "FILE")
        return self._time_transfer(operation, in_memory, in_file, self.agent.name)


class NixlTcp(_NixlBaseline):
    """Copies over TCP between two segmented pools, one here and one in a child process.

    The child's progress thread spins, and would slow the other measurements. The child is therefore
    kept stopped except during a transfer.
    """

    def __init__(self, shape: Shape, pool_blocks: int, transfer_blocks: int) -> None:
        super().__init__("UCX", shape, pool_blocks, transfer_blocks)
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

    def bandwidth(self, operation: str) -> float:
        """Run one "READ" or "WRITE" of the child's pool and return its bandwidth in GB/s."""
        local = self._segmented_blocks(self.address, self._shape.segments)
        remote = self._segmented_blocks(self._peer_address, self._shape.segments)
        self._peer.send_signal(signal.SIGCONT)
        try:
            return self._time_transfer(operation, local, remote, self._peer_name)
        finally:
            self._peer.send_signal(signal.SIGSTOP)


def _run_tcp_peer(size: int) -> None:
    """Print how to reach a new pool, and serve that pool until the parent closes stdin."""
    endpoint = _Endpoint("UCX", size, enable_prog_thread=True)
    print(endpoint.address, endpoint.agent.get_agent_metadata().hex(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _run_tcp_peer(int(sys.argv[1]))
