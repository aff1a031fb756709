"""Measures the GPU memory of other processes that a worker holds open, on any driver.

A real driver shows nothing of this in /proc. The GPU's free memory does not show it either while
the engine lives, and it moves with every other program on a shared GPU. So the tests start each
worker through this file, which logs what the driver maps and unmaps in that process.
"""

import os
import runpy
import subprocess
import types
from pathlib import Path

_FOLDER_VARIABLE = "CUDA_IPC_LOGS"


def install(folder, patch):
    """Have every worker that a `LocalCluster` starts from now on keep its log in `folder`."""
    from kvferry_engine import local_cluster

    def start(arguments, **options):
        if "worker" in arguments:
            module = arguments.index("-m")
            arguments = [*arguments[:module], __file__, *arguments[module + 2 :]]
        return subprocess.Popen(arguments, **options)

    patch.setenv(_FOLDER_VARIABLE, str(folder))
    replaced = types.SimpleNamespace(**vars(subprocess) | {"Popen": start})
    patch.setattr(local_cluster, "subprocess", replaced)


def open_allocations(pid):
    """Return the size in bytes of each allocation that this worker has open."""
    if _FOLDER_VARIABLE not in os.environ:
        return []  # The tests are running without CUDA.
    opened = []
    for line in _log_of(pid).read_text().split("\n")[:-1]:
        action, address, size = line.split()
        if action == "opened":
            opened.append((address, int(size)))
        else:
            opened.remove((address, int(size)))
    return [size for _, size in set(opened)]  # The driver maps a handle once, however often asked.


def _log_of(pid):
    return Path(os.environ[_FOLDER_VARIABLE], str(pid))


def _run_worker():
    from cuda.bindings import driver

    log = _log_of(os.getpid()).open("wb", buffering=0)
    open_handle, close_handle = driver.cuIpcOpenMemHandle, driver.cuIpcCloseMemHandle

    def describe(address):
        _, _, size = driver.cuMemGetAddressRange(address)
        return f"{int(address)} {size}\n".encode()

    def open_and_log(*arguments):
        status, address = open_handle(*arguments)
        if not status:
            log.write(b"opened " + describe(address))
        return status, address

    def close_and_log(address):
        allocation = describe(address)
        (status,) = close_handle(address)
        if not status:
            log.write(b"closed " + allocation)
        return (status,)

    def logged(function, action):
        def call_and_log(address, size, *arguments):
            (status,) = function(address, size, *arguments)
            if not status:
                log.write(f"{action} {int(address)} {size}\n".encode())
            return (status,)

        return call_and_log

    driver.cuIpcOpenMemHandle, driver.cuIpcCloseMemHandle = open_and_log, close_and_log
    driver.cuMemMap = logged(driver.cuMemMap, "opened")
    driver.cuMemUnmap = logged(driver.cuMemUnmap, "closed")
    runpy.run_module("kvferry_cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_worker()
