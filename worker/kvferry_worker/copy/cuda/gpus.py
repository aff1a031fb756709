"""Tracks the GPUs that a worker has opened, and picks the one that runs a copy."""

import asyncio
import threading
import uuid
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from kvferry.errors import InvalidLayout, IoError, Unsupported
from kvferry.memory import cuda
from kvferry_worker.copy.cuda.device import Gpu, KernelUse
from kvferry_worker.memory.region import Span


class Gpus:
    """Owns one `Gpu` for each device in use, opened on first need. It is thread-safe."""

    def __init__(self, kernel_use: KernelUse = KernelUse.TO_GPU) -> None:
        self._kernel_use = kernel_use
        self._opened: dict[int, Gpu] = {}
        # Each GPU has its own lock, so that a GPU that hangs while opening delays no other.
        self._opening: dict[int, threading.Lock] = {}
        self._fatal_error: Future[IoError] = Future()

    def open(self, ordinal: int) -> Gpu:
        """Return the GPU with this ordinal, and open it if necessary. This may block."""
        with self._opening.setdefault(ordinal, threading.Lock()):
            if ordinal not in self._opened:
                count = cuda.call("cuDeviceGetCount")
                if ordinal >= count:
                    raise Unsupported(f"there is no GPU {ordinal}: this process sees {count}")
                self._opened[ordinal] = Gpu(ordinal, self._kernel_use, self._on_fatal_error)
            return self._opened[ordinal]

    def find(self, gpu_uuid: bytes) -> Gpu:
        """Open the GPU with this UUID. Engines give UUIDs, since ordinals differ by process."""
        for ordinal in range(cuda.call("cuDeviceGetCount")):
            if gpu_uuid in (cuda.uuid_of(ordinal), _uuid_from_older_clients(ordinal)):
                return self.open(ordinal)
        name = uuid.UUID(bytes=gpu_uuid[:16].ljust(16))
        raise InvalidLayout(
            f"the worker cannot see the engine's device, GPU-{name} or MIG-{name}: check its"
            " CUDA_VISIBLE_DEVICES"
        )

    async def wait_for_fatal_error(self) -> IoError:
        """Wait for an error that has left a CUDA context unusable, and return it."""
        return await asyncio.wrap_future(self._fatal_error)

    def try_copy(self, source: Span, target: Span) -> bool:
        """Copy whole blocks if one GPU can reach both sides, and return whether one can.

        At least one side must be on a GPU. A GPU reaches its own memory and `page_lockable` memory,
        but neither another GPU's memory nor an engine's host memory.
        """
        ordinal, *others = {
            region.gpu for region, _ in (source, target) if not region.page_lockable
        }
        if others or ordinal is None:
            return False
        self._opened[ordinal].copy(source, target)
        return True

    def _on_fatal_error(self, error: IoError) -> None:
        with suppress(InvalidStateError):
            self._fatal_error.set_result(error)


def _uuid_from_older_clients(ordinal: int) -> bytes:
    """Return the UUID that older clients send for a device.

    With cuda-bindings 12, they name a MIG device by the whole GPU that it is part of.
    """
    return bytes(cuda.call("cuDeviceGetUuid", cuda.call("cuDeviceGet", ordinal)).bytes)
