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
    """Return a GPU's UUID, which unlike its ordinal is the same in every process.

    A MIG device has its own, which differs from that of the GPU that it is part of.
    """
    # In cuda-bindings 12 only the second version tells MIG devices apart. In 13 it is the only
    # version, and has the plain name.
    function = (
        "cuDeviceGetUuid_v2" if hasattr(driver(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    )
    return bytes(call(function, call("cuDeviceGet", ordinal)).bytes)


@dataclass(frozen=True)
class Allocation:
    """A GPU allocation from address `start` to `end`. Another process can open it by `handle`."""

    start: int
    end: int
    handle: bytes
    gpu_uuid: bytes


def ordinal_of(address: int) -> int:
    """Return the GPU whose memory is at `address`."""
    return int(_pointer_attribute("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", address))


def has_ipc_handle(ordinal: int, address: int) -> bool:
    """Return whether `export` can share the memory at `address`, as it can that of cudaMalloc."""
    with using(ordinal):
        return bool(_pointer_attribute("CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE", address))


def export(ordinal: int, address: int) -> Allocation:
    """Return the whole allocation that contains `address`, with its CUDA IPC handle."""
    with using(ordinal):
        start, size = map(int, call("cuMemGetAddressRange", address))
        handle = call("cuIpcGetMemHandle", start)
        content = ctypes.string_at(handle.getPtr(), HANDLE_BYTES)
        return Allocation(start, start + size, content, uuid_of(ordinal))


def _pointer_attribute(name: str, address: int) -> Any:
    try:
        return call("cuPointerGetAttribute", getattr(driver().CUpointer_attribute, name), address)
    except IoError as error:
        raise InvalidLayout(
            f"no GPU memory is mapped at {address:#x} ({error}): if the engine is asleep, attach"
            " its tensors after it wakes"
        ) from None
