"""How much host memory is available, under each version of control groups."""

import pytest

from kvferry.daemon.settings import StartupError
from kvferry_worker.memory.host import check_available

GIB = 1 << 30
MACHINE = {"proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable: 16777216 kB\n"}
V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": str(4 * GIB),
    "sys/fs/cgroup/pod/memory.current": str(3 * GIB),
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB}\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/not-visible-inside\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(3 * GIB),
    "sys/fs/cgroup/memory/memory.usage_in_bytes": str(GIB),
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0\n",
}
# In both, 2 GiB are page cache, half of it active, and 1 GiB is shared memory.
V2_CACHED = V2 | {
    "sys/fs/cgroup/pod/memory.stat": f"anon 0\nfile {3 * GIB}\nshmem {GIB}\n"
    f"inactive_anon {GIB}\ninactive_file {GIB}\nactive_file {GIB}\n"
}
V1_CACHED = V1 | {
    "sys/fs/cgroup/memory/memory.usage_in_bytes": str(3 * GIB),
    "sys/fs/cgroup/memory/memory.stat": f"active_file 0\ntotal_cache {3 * GIB}\n"
    f"total_shmem {GIB}\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "room", "cause"),
    [
        ({}, 16, "on this machine"),
        (V2, 2, "container"),
        (V1, 2, "container"),
        (V2_CACHED, 3, "container"),
        (V1_CACHED, 2, "container"),
    ],
)
def test_pools_must_fit_the_machine_and_the_container(tmp_path, files, room, cause):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    check_available(room * GIB, tmp_path)
    with pytest.raises(StartupError, match=f"only {room} GiB is available.*{cause}"):
        check_available(room * GIB + 1, tmp_path)
