"""Calls the CUDA driver through cuda-bindings, and raises its failures as kvferry errors."""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from kvferry.errors import InvalidLayout, IoError, Unsupported

# The size of a CUDA IPC memory handle.
HANDLE_BYTES = 64


@cache
def driver() -> Any:
    """Return the driver's bindings, loading them on first use. Raise Unsupported with no GPU."""
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Unsupported("CUDA needs cuda-bindings: install kvferry[cuda]") from None
    try:
        (status,) = bindings.cuInit(0)
    except RuntimeError:
        raise Unsupported("there is no GPU: NVIDIA's driver cannot be loaded") from None
    if status:
        raise Unsupported(f"there is no GPU that CUDA can use: {status.name}")
    return bindings


def call(function: str, *arguments: object) -> Any:
    """Call a driver function by name, and raise IoError if it fails.

    Return its one output, or a list if it has several outputs or none.
    """
    status, *values = getattr(driver(), function)(*arguments)
    check(function, status)
    return values[0] if len(values) == 1 else values


def check(function: str, status: int) -> None:
    """Raise IoError if the status that `function` returned is not success."""
    if status:
        name = driver().CUresult(status).name
        raise IoError(f"{function} failed with {name}", cuda_error=name)


@cache
def _context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Make a GPU's primary context current on this thread, for the body of the `with`."""
    call("cuCtxPushCurrent", _context(ordinal))
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


def uuid_of(ordinal: int) -> bytes:
    """Return a GPU's UUID, which unlike its ordinal is the same in every process."""
    return bytes(call("cuDeviceGetUuid", call("cuDeviceGet", ordinal)).bytes)


@dataclass(frozen=True)
class Allocation:
    """A GPU allocation from address `start` to `end`. Another process can open it by `handle`."""

    start: int
    end: int
    handle: bytes
    gpu_uuid: bytes


def export(address: int) -> Allocation:
    """Return the whole allocation that contains `address`, with its CUDA IPC handle."""
    attributes = driver().CUpointer_attribute
    try:
        device_ordinal = attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        ordinal = call("cuPointerGetAttribute", device_ordinal, address)
        with using(ordinal):
            ipc_capable = attributes.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
            if not call("cuPointerGetAttribute", ipc_capable, address):
                raise InvalidLayout(
                    "the memory has no CUDA IPC handle, as it is managed, pooled or made with the"
                    " virtual-memory API: allocate it with cudaMalloc, so without PyTorch's"
                    " expandable_segments and cudaMallocAsync, and without vLLM's sleep mode"
                )
            start, size = map(int, call("cuMemGetAddressRange", address))
            handle = call("cuIpcGetMemHandle", start)
            content = ctypes.string_at(handle.getPtr(), HANDLE_BYTES)
            return Allocation(start, start + size, content, uuid_of(ordinal))
    except IoError as error:
        raise InvalidLayout(f"the GPU's memory cannot be shared: {error}") from None
