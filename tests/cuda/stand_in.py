"""Builds driver.cpp, and makes this process and its children load it as NVIDIA's driver."""

import contextlib
import ctypes
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

_HERE = Path(__file__).parent


def install(folder, patch):
    """Compile the stand-in driver into `folder`, and put it first on the library path."""
    candidates = [
        *Path(sysconfig.get_path("purelib")).glob("nvidia/*/include"),
        Path("/usr/local/cuda/include"),
    ]
    headers = next(path for path in candidates if (path / "cuda.h").exists())
    kernel, library = _HERE / "../../worker/kvferry_worker/copy/cuda", folder / "libcuda.so.1"
    # Alignment is checked, since a GPU faults on what this processor would let pass.
    flags = "-std=c++20 -O2 -Wall -Werror -shared -fPIC -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic"
    flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    paths = ["-isystem", headers, "-I", kernel, "-o", library, _HERE / "driver.cpp"]
    (allocations := folder / "allocations").mkdir()
    subprocess.run(["c++", *flags.split(), f'-DALLOCATIONS="{allocations}"', *paths], check=True)
    ctypes.CDLL(library)
    patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


class Faults:
    """Turns the faults of driver.cpp on and off, and reads its log of calls."""

    def __init__(self, folder):
        self._folder = folder

    @contextlib.contextmanager
    def having(self, fault):
        (self._folder / fault).touch()
        try:
            yield
        finally:
            (self._folder / fault).unlink()

    def calls(self):
        """Return what has been queued on any stream since the last call of this method."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "calls").rename(self._folder / "seen").read_text().splitlines()
        return []


if __name__ == "__main__":  # Runs the command in the arguments on the stand-in.
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as environment:
        install(Path(scratch), environment)
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
