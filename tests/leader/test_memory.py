"""The leader's memory comes back without the cycle collector."""

import contextlib
import gc
from collections import Counter
from pathlib import Path

import grpc
import pytest

from kvferry import Client, LimitExceeded
from kvferry.protocol.channels import Endpoint
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.v1.types_pb2 import Blocks, Chunk
from kvferry.validation import limits
from kvferry_engine.local_cluster import LocalCluster
from tests.cache.scripted import ScriptedCache
from tests.leader.script import Script
from tests.no_collector import no_collector
from tests.simulator import world
from tests.support import POOLS, Group

PADDING_BYTES = 4 << 20


@contextlib.contextmanager
def no_cycles():
    """Fail if the block leaves any of the leader's objects to the collector."""

    def count_objects():
        kinds = Counter(map(type, gc.get_objects()))
        return Counter({k: n for k, n in kinds.items() if "kvferry_leader" in str(k.__module__)})

    gc.collect()
    gc.disable()
    try:
        yield
        before = count_objects()
    finally:
        gc.enable()
    gc.collect()
    assert dict(before - count_objects()) == {}


def test_no_failure_leaves_a_reference_cycle_in_the_core(monkeypatch):
    leaders, new_leader = [], world.Leader  # A real leader that is killed frees all at once.
    monkeypatch.setattr(world, "Leader", lambda *a: leaders.append(new_leader(*a)) or leaders[-1])
    with no_cycles():
        for seed in range(6):
            leaders.append(world.World(seed).run())
            leaders[-1].oracle = leaders[-1]._handoffs = leaders[-1]._cache_users = None
            leaders[-1].workers_at_acceptance = leaders[-1]._operations = None


def test_a_transfer_between_groups_that_finds_no_room_leaves_no_cycle(monkeypatch):
    script = Script()
    for name in "ab":
        ScriptedCache(script, name, port=name)
    monkeypatch.setattr(limits, "IDS_IN_FLIGHT", limits.Limit("ids_in_flight", 1))
    with no_cycles(), contextlib.suppress(LimitExceeded):
        script.submit("device", [0], "device", [0], "a", "b")
        pytest.fail("it was accepted")


def resident_bytes(daemon):
    return int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[1]) * 4096


@pytest.mark.slow
def test_refused_and_failed_requests_do_not_grow_a_real_leader(monkeypatch, tmp_path):
    many = Blocks(pool="device", ids=[0] * (PADDING_BYTES // 4))
    one, chunk = Blocks(pool="host", ids=[0]), Chunk(data=bytes(PADDING_BYTES))
    with (
        no_collector(monkeypatch, tmp_path),
        LocalCluster(log_level="error") as cluster,
        Client(cluster.address) as client,
        Endpoint(cluster.address).connect() as channel,
    ):
        Group(client, cluster.add_group(log_level="error", **POOLS)).fill("device", [0])
        stub = TransferServiceStub(channel)

        def abandon_a_read():
            next(call := stub.Read(pb.ReadRequest(source=many)))
            call.cancel()
            raise call

        failures = {
            "refused": lambda: stub.Transfer(pb.TransferRequest(source=many, target=one)),
            "refused write": lambda: stub.Write(iter([pb.WriteRequest(target=many)])),
            "too long": lambda: stub.Write(iter([pb.WriteRequest(target=one, chunks=[chunk])])),
            "late read": lambda: list(stub.Read(pb.ReadRequest(source=many, timeout_s=1e-3))),
            "abandoned read": abandon_a_read,
        }
        for name, fail in failures.items():
            sizes = []
            for _ in range(50):
                with pytest.raises(grpc.RpcError):
                    fail()
                client.state()
                sizes.append(resident_bytes(cluster.leader))
            assert min(sizes[-5:]) - max(sizes[:10]) < 15 * PADDING_BYTES, name
