"""The GPUs that a worker has had to do with."""

import asyncio
import threading
import uuid
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from kvferry.errors import InvalidLayout, IoError, Unsupported
from kvferry.memory import cuda
from kvferry_worker.copy.cuda.device import Gpu
from kvferry_worker.memory.region import Span


class Gpus:
    """Thread-safe."""

    def __init__(self, with_kernel: bool = True) -> None:
        self._with_kernel = with_kernel
        self._opened: dict[int, Gpu] = {}
        self._opening: dict[int, threading.Lock] = {}  # so that a GPU that hangs holds up no other
        self._broken: Future[IoError] = Future()

    def open(self, ordinal: int) -> Gpu:
        with self._opening.setdefault(ordinal, threading.Lock()):
            if ordinal not in self._opened:
                if ordinal >= (count := cuda.call("cuDeviceGetCount")):
                    raise Unsupported(f"there is no GPU {ordinal}: this process sees {count}")
                self._opened[ordinal] = Gpu(ordinal, self._with_kernel, self._break)
            return self._opened[ordinal]

    def find(self, gpu_uuid: bytes) -> Gpu:
        for ordinal in range(cuda.call("cuDeviceGetCount")):
            if cuda.uuid_of(ordinal) == gpu_uuid:
                return self.open(ordinal)
        name = uuid.UUID(bytes=gpu_uuid[:16].ljust(16))
        raise InvalidLayout(f"the worker cannot see GPU-{name}: check its CUDA_VISIBLE_DEVICES")

    async def broken(self) -> IoError:
        """Waits for an error that has poisoned a context."""
        return await asyncio.wrap_future(self._broken)

    def try_copy(self, source: Span, target: Span) -> bool:
        """Whole blocks, if one GPU can reach both ends. One end at least is on a GPU."""
        ordinal, *others = {region.gpu for region, _ in (source, target) if not region.lockable}
        if others or ordinal is None:
            return False
        self._opened[ordinal].copy(source, target)
        return True

    def _break(self, error: IoError) -> None:
        with suppress(InvalidStateError):
            self._broken.set_result(error)
