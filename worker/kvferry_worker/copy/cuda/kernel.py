"""Compiles copy_blocks.cu with NVRTC at run time.

The result is machine code for the exact GPU, so the driver does not have to compile anything.
"""

import importlib
from importlib.resources import files
from typing import Any

from kvferry.errors import IoError, Unsupported
from kvferry.memory import cuda

NAME = "copy_blocks"


def load(architecture: int) -> Any:
    """Compile the kernel, load it into the current CUDA context, and return its function."""
    try:
        module = cuda.call("cuModuleLoadData", compile_for(architecture))
    except IoError as error:
        driver = cuda.call("cuDriverGetVersion") // 1000
        compiler = _call_nvrtc("nvrtcVersion")
        raise Unsupported(
            f"a driver for CUDA {driver} refuses the kernel from NVRTC {compiler} ({error}):"
            f" install 'cuda-bindings[all]<{driver + 1}', or give the worker --no-gpu-kernel"
        ) from None
    return cuda.call("cuModuleGetFunction", module, NAME.encode())


def compile_for(architecture: int) -> bytes:
    """Return the kernel's CUBIN for a compute capability, such as 90 for sm_90."""
    source = files(__package__).joinpath(f"{NAME}.cu").read_bytes()
    program = _call_nvrtc("nvrtcCreateProgram", source, f"{NAME}.cu".encode(), 0, [], [])
    try:
        _call_nvrtc("nvrtcCompileProgram", program, 1, [b"--gpu-architecture=sm_%d" % architecture])
        image = bytes(_call_nvrtc("nvrtcGetCUBINSize", program))
        _call_nvrtc("nvrtcGetCUBIN", program, image)  # The bindings fill the bytes in place.
        return image
    finally:
        _call_nvrtc("nvrtcDestroyProgram", program)


def _call_nvrtc(function: str, *arguments: object) -> Any:
    """Call an NVRTC function by name, and return its first result. Raise Unsupported on failure."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        status, *values = getattr(nvrtc, function)(*arguments)
    except RuntimeError:
        raise Unsupported("NVRTC cannot be loaded: pip install 'kvferry[cuda]'") from None
    if status:
        raise Unsupported(f"the copy kernel cannot be compiled: {function} gives {status.name}")
    return values[0] if values else None
