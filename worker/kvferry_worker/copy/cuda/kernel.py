"""Compiles copy_blocks.cu at run time, for the very GPU, so that the driver need not."""

import importlib
from importlib.resources import files
from typing import Any

from kvferry.errors import IoError, Unsupported
from kvferry.memory import cuda

NAME = "copy_blocks"


def load(architecture: int) -> Any:
    """Into the current context."""
    try:
        module = cuda.call("cuModuleLoadData", compile_for(architecture))
    except IoError as error:
        driver, compiler = cuda.call("cuDriverGetVersion") // 1000, _call("nvrtcVersion")
        raise Unsupported(
            f"a driver for CUDA {driver} refuses the kernel from NVRTC {compiler} ({error}):"
            f" install 'cuda-bindings[all]<{driver + 1}', or give the worker --no-gpu-kernel"
        ) from None
    return cuda.call("cuModuleGetFunction", module, NAME.encode())


def compile_for(architecture: int) -> bytes:
    """`architecture` is such as 90."""
    source = files(__package__).joinpath(f"{NAME}.cu").read_bytes()
    program = _call("nvrtcCreateProgram", source, f"{NAME}.cu".encode(), 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, 1, [b"--gpu-architecture=sm_%d" % architecture])
        image = bytes(_call("nvrtcGetCUBINSize", program))
        _call("nvrtcGetCUBIN", program, image)  # the bindings fill a bytes object in place
        return image
    finally:
        _call("nvrtcDestroyProgram", program)


def _call(function: str, *arguments: object) -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        status, *values = getattr(nvrtc, function)(*arguments)
    except RuntimeError:
        raise Unsupported("NVRTC cannot be loaded: install kvferry's extra, cuda") from None
    if status:
        raise Unsupported(f"the copy kernel cannot be compiled: {function} gives {status.name}")
    return values[0] if values else None
