"""After any failure, a worker frees memory and sockets without the cycle collector."""

import threading
from pathlib import Path

import grpc
import pytest

import kvferry
from kvferry import Client, Format
from kvferry.v1 import types_pb2
from kvferry.v1.transfer_pb2 import ReadRequest, WriteRequest
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry_engine.local_cluster import LocalCluster
from tests.no_collector import no_collector
from tests.support import PORT, disk, engine_mappings, frozen, metric, start_groups, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def uncollected(private_environment, tmp_path_factory):
    """A cluster with no collector, and two groups. The first is the one that the tests look at."""
    with (
        pytest.MonkeyPatch.context() as patch,
        no_collector(patch, tmp_path_factory.mktemp("site")),
        LocalCluster(silence_limit=60, log_level="error") as cluster,
        Client(cluster.address) as client,
    ):
        settings = {"block_bytes": MIB, "host_size": 4 * MIB, "log_level": "error"} | PORT
        with_disk = settings | disk(tmp_path_factory.mktemp("disk"), 4, MIB)
        yield cluster, *start_groups(cluster, client, 1, default=with_disk, other=settings)


@pytest.fixture
def group(uncollected):
    yield uncollected[1]
    uncollected[1].assert_drained()


@pytest.fixture
def stub(uncollected):
    with grpc.insecure_channel(uncollected[0].address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield TransferServiceStub(channel)


def start_read(stub, pool, timeout_s=60):
    """Start a read that is too long for the buffers in between, and consume none of it."""
    source = types_pb2.Blocks(pool=pool, ids=[0] * 1000)
    return stub.Read(ReadRequest(source=source, timeout_s=timeout_s))


def abandon_a_read(stub, pool):
    next(call := start_read(stub, pool))
    call.cancel()


def let_a_read_time_out(stub, pool, worker):
    before = failures(worker)
    call = start_read(stub, pool, timeout_s=0.2)
    wait_until(lambda: failures(worker) > before)
    call.cancel()


def truncate_a_write(stub, pool, worker):
    started = threading.Event()

    def requests():
        target = types_pb2.Blocks(pool=pool, ids=[1, 2, 3])
        yield WriteRequest(target=target, chunks=[types_pb2.Chunk(data=bytes(MIB))])
        started.wait(30)

    call = stub.Write.future(requests())
    wait_until(lambda: metric(worker, "kvferry_worker_transfers_in_flight"))
    started.set()
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def failures(worker):
    total = "kvferry_worker_transfers_total"
    return metric(worker, total) - metric(worker, total, outcome="ok")


def buffer_bytes(worker):
    """Count the bytes of the worker's own buffers, which are those that ask for huge pages."""
    entries = Path(f"/proc/{worker.pid}/smaps").read_text().split("\nSize:")[1:]
    flags = [entry.partition("VmFlags:")[2].partition("\n")[0].split() for entry in entries]
    return sum(int(e.split()[0]) << 10 for e, f in zip(entries, flags, strict=True) if "hg" in f)


@pytest.mark.parametrize(
    "failure", ["abandoned read", "late read", "broken write", "late pull", "damaged disk block"]
)
def test_an_engines_memory_is_unmapped_after_a_failed_copy(
    uncollected, group, stub, engine_array, failure
):
    worker, other = group.workers[0], uncollected[2]
    with group.client.attach("engine", engine_array((4, MIB))):
        assert engine_mappings(worker) == 1
        match failure:
            case "abandoned read":
                abandon_a_read(stub, "engine")
            case "late read":
                let_a_read_time_out(stub, "engine", worker)
            case "broken write":
                truncate_a_write(stub, "engine", worker)
            case "late pull":
                other.fill("host", [0])
                with frozen(other.workers[0]):
                    pull = other.send("host", [0], group, "engine", [0])
                    wait_until(lambda: metric(worker, "kvferry_worker_transfers_in_flight"))
                    pull.cancel()
                    wait_until(lambda: not metric(worker, "kvferry_worker_transfers_in_flight"))
            case "damaged disk block":
                group.fill("disk", [3])
                with (worker.settings["disk_dir"] / "default.0.data").open("r+b") as file:
                    file.seek(4 * MIB)
                    file.write(b"damage")
                error = group.copy("disk", [3], "engine", [0]).exception()
                assert error.reason == "CHECKSUM_MISMATCH"
    assert engine_mappings(worker) == 0


@pytest.mark.parametrize("refuser", ["worker", "leader"])
def test_a_refused_engines_memory_is_unmapped_before_the_engine_gets_the_error(
    uncollected, group, engine_array, refuser
):
    cluster, options = uncollected[0], {"pool": "host"}
    if refuser == "leader":  # Only the leader knows the other rank's format.
        [group] = start_groups(cluster, group.client, 2, unformatted={"host_size": MIB})
        options = {"pool": "engine", "group": group.name}
        group.client.attach(
            **options, tensors=engine_array((4, MIB)), rank=1, format=Format(model_id="a")
        )
        options["format"] = Format(model_id="b")
    with pytest.raises((kvferry.PoolExists, kvferry.FormatMismatch)):
        group.client.attach(**options, tensors=engine_array((4, MIB)))
    assert engine_mappings(group.workers[0]) == 0


def test_failed_reads_and_writes_of_a_disk_leave_no_buffer_behind(group, stub):
    worker = group.workers[0]
    assert group.fill("disk", [0]) == group.read("disk", [0])
    if not (before := buffer_bytes(worker)):
        pytest.skip("this kernel has no transparent huge pages, by which the buffers are found")
    for _ in range(3):
        abandon_a_read(stub, "disk")
        group.assert_drained()
        truncate_a_write(stub, "disk", worker)
        group.assert_drained()
    wait_until(lambda: buffer_bytes(worker) <= before)


@pytest.mark.slow
def test_a_lost_leader_leaves_no_mapping_or_socket_behind(monkeypatch, tmp_path, engine_array):
    def descriptors():
        return len(list(Path(f"/proc/{worker.pid}/fd").iterdir()))

    with (
        no_collector(monkeypatch, tmp_path),
        LocalCluster(silence_limit=3) as cluster,
        Client(cluster.address) as client,
        grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        [worker] = cluster.add_group(block_bytes=MIB, host_size=MIB)
        before = descriptors()
        with client.attach("engine", engine_array((4, MIB))):
            next(call := start_read(TransferServiceStub(channel), "engine"))
            with frozen(cluster.leader):
                wait_until(lambda: not metric(worker, "kvferry_worker_joined"))
            wait_until(lambda: metric(worker, "kvferry_worker_joined"))
            call.cancel()
        assert engine_mappings(worker) == 0
        wait_until(lambda: descriptors() <= before)
