"""CUDA's driver, through cuda-bindings, with its failures as errors. It is loaded on first use."""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from kvferry.errors import InvalidLayout, IoError, Unsupported

HANDLE_BYTES = 64


@cache
def driver() -> Any:
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Unsupported("CUDA needs cuda-bindings: install kvferry's extra, cuda") from None
    try:
        (status,) = bindings.cuInit(0)
    except RuntimeError:
        raise Unsupported("there is no GPU: NVIDIA's driver cannot be loaded") from None
    if status:
        raise Unsupported(f"there is no GPU that CUDA can use: {status.name}")
    return bindings


def call(function: str, *arguments: object) -> Any:
    """Returns what the function gives beside its status: nothing, a value, or a list of them."""
    status, *values = getattr(driver(), function)(*arguments)
    check(function, status)
    return values[0] if len(values) == 1 else values


def check(function: str, status: int) -> None:
    if status:
        name = driver().CUresult(status).name
        raise IoError(f"{function} failed with {name}", cuda_error=name)


@cache
def _context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Calls within go to that GPU."""
    call("cuCtxPushCurrent", _context(ordinal))
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


def uuid_of(ordinal: int) -> bytes:
    """Processes number their GPUs differently, but agree on this."""
    return bytes(call("cuDeviceGetUuid", call("cuDeviceGet", ordinal)).bytes)


@dataclass(frozen=True)
class Allocation:
    """Addresses `start` to `end` of a GPU, which another process can open by `handle`."""

    start: int
    end: int
    handle: bytes
    gpu_uuid: bytes


def export(address: int) -> Allocation:
    """The whole allocation that holds `address`."""
    ask = driver().CUpointer_attribute
    try:
        ordinal = call("cuPointerGetAttribute", ask.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        with using(ordinal):
            classic = ask.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
            if not call("cuPointerGetAttribute", classic, address):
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
