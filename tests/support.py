"""What tests of real processes share."""

import contextlib
import itertools
import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvferry import Blocks
from kvferry_bench.workloads.known_bytes import known_bytes
from tests.cuda import ipc_memory

ROOT = Path(__file__).parent.parent
BLOCKS = 64
BLOCK_BYTES = 48 * 1024  # one is copied on the event loop, and two on the threads
POOLS = {
    "block_bytes": BLOCK_BYTES,
    "segments": 6,
    "device_size": BLOCKS * BLOCK_BYTES,
    "host_size": BLOCKS * BLOCK_BYTES,
}
PORT = {"peer_listen": "127.0.0.1:0"}
HEADER_BYTES, RECORD_BYTES = 8192, 64
LATER_FIELD = b"\xf8\x3f\x01"  # number 1,023 of any message
KVFERRY = [sys.executable, "-m", "kvferry_cli"]
ANY_PORT = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]

_identities = itertools.count(1)


def disk(folder, blocks=BLOCKS, slot_bytes=BLOCK_BYTES):
    """A worker's settings for a disk pool of so many blocks, by the sum in docs/disk.md."""
    return {
        "disk_dir": folder,
        "disk_size": HEADER_BYTES
        + max(HEADER_BYTES, slot_bytes)
        + blocks * (slot_bytes + RECORD_BYTES),
    }


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    """For a program that cannot listen on port 0 and say which port it got."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def kvferry(*arguments, **options):
    command = [*KVFERRY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


@contextlib.contextmanager
def up(*arguments):
    """Runs `kvferry up`, and yields the process and the line that it printed."""
    command = [*KVFERRY, "up", *ANY_PORT, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.terminate()


@contextlib.contextmanager
def documented_cluster(page):
    """Runs the `kvferry up` lines of a page of the manual, and yields the leader's address."""
    with contextlib.ExitStack() as stack:
        address = ""
        for flags in re.findall(r"kvferry up (--.*)", page):
            flags = flags.replace("127.0.0.1:7420", address).split()
            address = stack.enter_context(up(*flags))[1]["address"]
        yield address


def http_get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def metric(daemon, name, **labels):
    """The sum of a daemon's samples that have this name and these labels."""
    families = text_string_to_metric_families(http_get(daemon.metrics, "/metrics")[1])
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def restart(daemon):
    daemon.kill()
    daemon.start()
    return daemon.wait_ready()


@contextlib.contextmanager
def frozen(daemon):
    daemon.freeze()
    try:
        yield
    finally:
        daemon.thaw()


def engine_mappings(worker):
    """Count the engines' shared arrays and GPU allocations that the worker holds open."""
    maps = Path(f"/proc/{worker.pid}/maps").read_text()
    return maps.count("memfd:kvferry ") + len(ipc_memory.open_allocations(worker.pid))


def listening_ports(daemon):
    """But for that of its metrics."""
    links = set()
    for path in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(str(path.readlink()))
    tables = (Path(f"/proc/{daemon.pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
    ports = {int(r[1][-4:], 16) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in links}
    return sorted(ports - {int(daemon.metrics.rpartition(":")[2])})


def start_groups(cluster, client, ranks, **settings_by_name):
    """Side by side, which is quicker."""
    workers = {
        name: [cluster.add_worker(group=name, rank=r, ranks=ranks, **own) for r in range(ranks)]
        for name, own in settings_by_name.items()
    }
    return [Group(client, [w.wait_ready() for w in each], name) for name, each in workers.items()]


class Group:
    """A running group, as a test sees it."""

    def __init__(self, client, workers, name="default"):
        self.client, self.workers, self.name = client, workers, name

    def blocks(self, pool, ids):
        return Blocks(pool, ids, self.name)

    def state(self):
        return self.client.state().groups[self.name]

    def fresh_bytes(self, count):
        identities = [next(_identities) for _ in range(count)]
        workers = self.state().workers.values()
        return [known_bytes(identities, w.rank, w.block_bytes) for w in workers]

    def fill(self, pool, ids):
        """Write bytes that were never written before, and return them."""
        data = self.fresh_bytes(len(ids))
        self.client.write(self.blocks(pool, ids), data)
        return data

    def read(self, pool, ids):
        return self.client.read(self.blocks(pool, ids))

    def copy(self, source, source_ids, target, target_ids, **options):
        return self.send(source, source_ids, self, target, target_ids, **options)

    def send(self, source, source_ids, receiver, target, target_ids, **options):
        ends = self.blocks(source, source_ids), receiver.blocks(target, target_ids)
        return self.client.transfer(*ends, **options)

    def open_cache(self, **options):
        return self.client.open_cache(self.name, **{"block_tokens": 4} | options).result()

    def wait_for(self, **counts):
        wait_until(lambda: counts.items() <= vars(self.state()).items())

    def assert_drained(self):
        self.wait_for(ready=True, waiting=0, running=0, unsettled=0, offers=0)
        if self.state().cache:
            wait_until(lambda: not any(t.pinned for t in self.state().cache.tiers.values()))
            assert (self.state().cache.leases, self.state().cache.backlog) == (0, 0)
