"""One caller's unusual or heavy use of the protocol affects only that caller."""

import threading

import grpc
import pytest

from kvferry import Client
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.status import from_status
from kvferry.v1 import cache_pb2
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.v1.types_pb2 import Blocks, Chunk
from kvferry.validation import limits
from kvferry_engine.local_cluster import LocalCluster
from tests.support import POOLS, Group, restart

ONE, OTHER = (Blocks(pool=pool, ids=[0]) for pool in ("device", "host"))
MANY = 100_000


@pytest.fixture
def stub(cluster):
    with Endpoint(cluster.address).connect() as channel:
        yield TransferServiceStub(channel)


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return from_status(raised.value)


def test_a_huge_repeated_field_is_refused_by_the_name_of_its_limit(group, stub):
    before = group.fill("host", [0])
    spec = cache_pb2.CacheSpec(block_tokens=4, layer_groups=[cache_pb2.LayerGroup()] * MANY)
    opening = cache_pb2.CacheRequest(spec=spec, open=cache_pb2.Open())
    bound = pb.TransferRequest(source=ONE, target=OTHER, attachments=range(MANY))
    calls = [
        lambda: stub.Transfer(bound),
        lambda: stub.Wait(pb.WaitRequest(request_id="x" * MANY)),
        lambda: stub.Cache(opening),
        lambda: stub.Write(iter([pb.WriteRequest(target=OTHER, sizes=[1] * MANY)])),
        lambda: stub.Write(iter([pb.WriteRequest(target=OTHER, chunks=[Chunk()] * MANY)])),
    ]
    names = [failure(call).metadata.get("limit") for call in calls]
    assert names == ["attachments_per_request", "text_field_bytes", *["fields_per_request"] * 3]

    calls = [pb.Call(tag=1), pb.Call(tag=2, cache=opening), pb.Call(tag=3)]
    responses = stub.Session(iter([pb.SessionRequest(calls=calls)]))
    answers = [(a.tag, a.error.metadata.get("limit")) for r in responses for a in r.answers]
    assert answers == [(1, None), (2, "fields_per_request"), (3, None)]
    assert group.read("host", [0]) == before


def test_a_burst_of_heavy_calls_is_spread_over_many_iterations_of_the_event_loop(new_group, stub):
    group = new_group()
    group.open_cache()
    keys = b"".join(n.to_bytes(16) for n in range(8000))
    lookup = cache_pb2.CacheRequest(group=group.name, lookup=cache_pb2.Lookup(keys=keys))
    burst = pb.SessionRequest(calls=[pb.Call(tag=n, cache=lookup) for n in range(250)])
    answers = stub.Session(iter([burst]))
    sizes = [len(response.answers) for response in answers if response.answers]
    # The leader sends what has queued in each iteration of its loop, so each batch shows one.
    assert (sum(sizes), len(sizes) > 1) == (250, True)


@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_read_or_write_that_fails_as_it_is_accepted_gives_its_own_reason(group, stub, kind):
    group.fill("device", [0])
    calls = {
        "read": lambda: list(stub.Read(pb.ReadRequest(source=ONE, timeout_s=1e-300))),
        "write": lambda: stub.Write(iter([pb.WriteRequest(target=OTHER, timeout_s=1e-300)])),
    }
    error = failure(calls[kind])
    assert (error.reason, error.settled) == ("DEADLINE_EXCEEDED", True)


@pytest.mark.slow
def test_a_caller_may_send_keepalive_pings(group, cluster):
    """gRPC pings once a second at most, and by default a server hangs up at the fourth."""
    options = [
        ("grpc.keepalive_time_ms", 100),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_http_proxy", 0),
    ]
    group.fill("device", [0])
    offer = group.client.offer("waited-for", group.blocks("device", [0]))
    group.wait_for(offers=1)
    try:
        with grpc.insecure_channel(cluster.address, options) as channel:
            request = pb.WaitRequest(request_id=offer.request_id, timeout_s=7)
            assert TransferServiceStub(channel).Wait(request).state == pb.TRANSFER_STATE_RUNNING
    finally:
        offer.cancel()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_workers_and_clients_can_connect_while_the_limit_of_waiting_calls_is_reached():
    with (
        LocalCluster(silence_limit=60) as cluster,
        Client(cluster.address) as client,
        Endpoint(cluster.address).connect() as channel,
    ):
        Group(client, cluster.add_group(**POOLS)).fill("device", [0])
        other = cluster.add_group(group="other", **POOLS)
        offer = client.offer("waited-for", Group(client, []).blocks("device", [0]), timeout=290)
        Group(client, []).wait_for(offers=1)
        stub, one_ended = TransferServiceStub(channel), threading.Event()
        request = pb.WaitRequest(request_id=offer.request_id, timeout_s=290)
        calls = [stub.Wait.future(request) for _ in range(limits.WAITING_CALLS.maximum + 1)]
        for call in calls:
            call.add_done_callback(lambda _: one_ended.set())
        assert one_ended.wait(200)
        [refused] = [call for call in calls if call.done()]
        assert from_status(refused).metadata["limit"] == "waiting_calls"
        restart(other[0])
        with Client(cluster.address) as later:
            group = Group(later, other, "other")
            assert group.fill("host", [0]) == group.read("host", [0])
        offer.cancel()
