"""Keeps a worker on the NUMA node of its GPU.

On a machine with several processors, each GPU is wired to one of them. A copy to another
processor's memory crosses the link between the two, which is slower than the GPU's own. Linux puts
a page on the node of the thread that first touches it. So a worker that runs on the GPU's node
before it allocates its pools gets both its memory and its copy threads there.
"""

import contextlib
import os
from pathlib import Path


def run_near_device(pci_address: str, sysfs: Path = Path("/sys")) -> set[int]:
    """Restrict this process to the allowed CPUs that are nearest to a PCI device, and return them.

    Nothing changes if Linux does not say which those are, or if none of them is allowed.
    """
    try:
        listed = (sysfs / "bus/pci/devices" / pci_address.lower() / "local_cpulist").read_text()
    except OSError:
        return set()
    nearest: set[int] = set()
    for span in filter(None, listed.strip().split(",")):  # For example, "0-31,64-95".
        first, _, last = span.partition("-")
        nearest.update(range(int(first), int(last or first) + 1))
    cpus = nearest & os.sched_getaffinity(0)
    # Each thread has its own set of CPUs, which the threads that it starts inherit.
    for thread in Path("/proc/self/task").iterdir() if cpus else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
    return cpus
