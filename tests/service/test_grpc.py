"""The protocol, as a client in any language sees it."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import kvferry
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.status import from_status
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1 import worker_pb2
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.v1.types_pb2 import REASON_UNSUPPORTED, Blocks, Chunk
from kvferry.validation import limits
from kvferry_engine.local_cluster import LocalCluster
from tests.support import BLOCK_BYTES, LATER_FIELD, frozen


@pytest.fixture
def channel(cluster):
    with Endpoint(cluster.address).connect() as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return TransferServiceStub(channel)


def request(source=("device", [0]), target=("host", [0]), **fields):
    source, target = (Blocks(pool=pool, ids=ids) for pool, ids in (source, target))
    return pb.TransferRequest(source=source, target=target, **fields)


def failure(call, *arguments):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments)
    return from_status(raised.value)


def test_transfer_answers_when_it_has_ended(group, stub):
    data = group.fill("device", [0])
    result = stub.Transfer(request())
    assert (result.state, result.settled, len(result.ranks)) == (pb.TRANSFER_STATE_DONE, True, 2)
    assert group.read("host", [0]) == data


def test_an_empty_transfer_needs_no_pool_or_group(stub):
    submitted = stub.Submit(pb.TransferRequest())
    assert stub.Wait(pb.WaitRequest(request_id=submitted.request_id)) == submitted
    assert submitted.state == stub.Transfer(pb.TransferRequest()).state == pb.TRANSFER_STATE_DONE


def test_an_error_is_a_standard_status_with_error_info(stub):
    with pytest.raises(grpc.RpcError) as raised:
        stub.Transfer(request(source=("device", [])))
    trailer = dict(raised.value.trailing_metadata())["grpc-status-details-bin"]
    info = error_details_pb2.ErrorInfo()
    assert status_pb2.Status.FromString(trailer).details[0].Unpack(info)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (info.domain, info.reason) == ("kvferry", "COUNT_MISMATCH")
    assert dict(info.metadata) == {"source_count": "0", "target_count": "1"}


def test_cancel_has_an_answer_for_a_transfer_in_any_state(group, stub):
    def cancel(name):
        return stub.Cancel(pb.CancelRequest(request_id=name)).state

    group.fill("device", [0])
    done = stub.Transfer(request(request_id="to be done")).request_id
    with frozen(group.workers[0]):
        running, waiting = (stub.Submit(request()) for _ in range(2))
        polled = stub.Wait(pb.WaitRequest(request_id=waiting.request_id, timeout_s=0.01))
        assert polled.state == pb.TRANSFER_STATE_WAITING
        assert cancel("unknown") == pb.TRANSFER_STATE_UNSPECIFIED
        assert cancel(done) == pb.TRANSFER_STATE_DONE
        assert cancel(waiting.request_id) == cancel(waiting.request_id) == pb.TRANSFER_STATE_FAILED
        assert cancel(running.request_id) == pb.TRANSFER_STATE_RUNNING
    error = failure(stub.Wait, pb.WaitRequest(request_id=waiting.request_id))
    assert (error.reason, error.result.transfer_id) == ("CANCELLED", waiting.transfer_id)
    assert failure(stub.Wait, pb.WaitRequest(request_id="unknown")).reason == "UNKNOWN_TRANSFER"
    stale = pb.WaitRequest(request_id=done, epoch=running.epoch + 1)
    assert failure(stub.Wait, stale).reason == "LEADER_LOST"


def test_an_abandoned_call_cancels_its_transfer_unless_it_can_be_retried(group, stub):
    group.fill("device", [0])
    with frozen(group.workers[0]):
        stub.Submit(request())
        calls = [stub.Transfer.future(request(request_id=name)) for name in ("", "kept")]
        group.wait_for(waiting=2)
        for call in reversed(calls):
            call.cancel()
        group.wait_for(waiting=1)
    assert stub.Wait(pb.WaitRequest(request_id="kept")).state == pb.TRANSFER_STATE_DONE


def test_a_session_answers_every_call_and_ends_after_the_last(group, stub):
    group.fill("device", [0])
    calls = [pb.Call(tag=tag, transfer=request()) for tag in range(1000)]
    calls += [pb.Call(tag=1000, transfer=request(target=("host", [])))]
    barriers = set(range(1001, 1011))
    calls += [pb.Call(tag=tag) for tag in sorted(barriers)]
    welcome, *responses = stub.Session(iter([pb.SessionRequest(calls=calls)]))
    answers = [answer for response in responses for answer in response.answers]
    assert welcome.welcome.epoch == group.client.state().epoch
    assert sorted(answer.tag for answer in answers) == list(range(1011))
    assert [answer.tag for answer in answers if answer.HasField("error")] == [1000]
    # Answers that are ready together share a message, though a time slice may end among them.
    assert any(len(barriers & {answer.tag for answer in r.answers}) > 1 for r in responses)


def test_a_write_fits_in_one_message_with_no_checksums(group, stub):
    data = group.fresh_bytes(1)
    chunks = [Chunk(rank=rank, data=data[rank]) for rank in (1, 0)]
    stub.Write(iter([pb.WriteRequest(target=Blocks(pool="host", ids=[0]), chunks=chunks)]))
    *parts, last = stub.Read(pb.ReadRequest(source=Blocks(pool="host", ids=[0])))
    assert sorted((p.chunk.rank, p.chunk.data) for p in parts) == list(enumerate(data))
    assert last.result.state == pb.TRANSFER_STATE_DONE


@pytest.mark.parametrize(
    ("chunk", "reason"),
    [
        (Chunk(rank=1, data=bytes(BLOCK_BYTES - 1)), "SIZE_MISMATCH"),
        (Chunk(rank=1, data=bytes(BLOCK_BYTES + 1)), "SIZE_MISMATCH"),
        (Chunk(rank=2, data=bytes(BLOCK_BYTES)), "SIZE_MISMATCH"),
        (Chunk(rank=1, data=bytes(BLOCK_BYTES), checksum=1), "CHECKSUM_MISMATCH"),
    ],
)
def test_a_write_that_goes_wrong_is_never_served(group, stub, chunk, reason):
    chunks = [Chunk(rank=0, data=bytes(BLOCK_BYTES)), chunk]
    write = pb.WriteRequest(target=Blocks(pool="host", ids=[0]), chunks=chunks)
    assert failure(stub.Write, iter([write])).reason == reason
    with pytest.raises(kvferry.BlockEmpty):
        group.read("host", [0])


@pytest.mark.parametrize("ending", ["hangs up", "stalls"])
def test_a_write_whose_caller_never_finishes_leaves_its_blocks_empty(group, stub, ending):
    over = threading.Event()

    def requests():
        chunks = [Chunk(rank=rank, data=bytes(BLOCK_BYTES // 2)) for rank in range(2)]
        timeout_s = 0.2 if ending == "stalls" else 60
        yield pb.WriteRequest(
            target=Blocks(pool="host", ids=[0]), chunks=chunks, timeout_s=timeout_s
        )
        over.wait()

    group.fill("host", [0])
    call = stub.Write.future(requests())
    if ending == "stalls":
        assert failure(call.result).reason == "DEADLINE_EXCEEDED"
    else:
        group.wait_for(running=1)
        call.cancel()
    over.set()
    group.assert_drained()
    with pytest.raises(kvferry.BlockEmpty):
        group.read("host", [0])


def test_a_reader_that_stalls_holds_its_blocks_only_until_the_deadline(new_group, stub):
    group = new_group(block_bytes="1m", host_size="2m")
    data = group.fill("host", [1])
    group.fill("host", [0])
    source = Blocks(group=group.name, pool="host", ids=[0] * 10_000)
    stalled = stub.Read(pb.ReadRequest(source=source, timeout_s=0.5))
    next(stalled)
    group.copy("host", [1], "host", [0]).result()
    assert group.read("host", [0]) == data
    assert failure(list, stalled).reason == "DEADLINE_EXCEEDED"


def test_health_and_reflection_are_on(channel):
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "kvferry.v1.TransferService" in database.get_services()
    assert database.FindFileContainingSymbol("kvferry.v1.TransferRequest").package == "kvferry.v1"


def test_too_many_ids_are_refused_by_the_name_of_the_limit(stub):
    ids = range(limits.IDS_PER_TRANSFER.maximum + 1)
    error = failure(stub.Transfer, request(("device", ids), ("host", ids)))
    assert (error.reason, error.metadata["limit"]) == ("LIMIT_EXCEEDED", "ids_per_transfer")


METHODS = [
    method
    for module in (pb, worker_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_malformed_message_gets_an_error_and_harms_nobody(group, channel, method):
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    assert failure(list, call(iter([b"\xff\xff\xff"]))).reason == "INVALID_REQUEST"
    assert group.fill("host", [0]) == group.read("host", [0])


def hello(**fields):
    return worker_pb2.Notice(hello=worker_pb2.Hello(**{"group": "odd", "ranks": 1} | fields))


@pytest.mark.parametrize(
    "notices",
    [
        [worker_pb2.Notice(report=worker_pb2.Report())],
        [hello(group="../odd")],
        [hello(rank=1)],
        [hello(holdings=worker_pb2.Holdings(pools=[worker_pb2.PoolSpec(name="p")]))],
        [hello(), worker_pb2.Notice(labels=worker_pb2.LabelPage(pool="p"))],
        [hello(), worker_pb2.Notice(join=worker_pb2.Join()), worker_pb2.Notice(drop_pool="p")],
        [hello(), hello()],
    ],
)
def test_a_worker_that_breaks_the_protocol_is_refused(group, channel, notices):
    link = channel.stream_stream("/kvferry.v1.WorkerService/Link")
    message = worker_pb2.LinkRequest(notices=notices).SerializeToString()
    assert failure(list, link(iter([message]))).reason == "INVALID_REQUEST"
    assert group.state().ready


def test_a_request_with_a_field_from_a_later_version_is_refused(stub, group):
    group.fill("device", [0])
    before = group.fill("host", [0])
    later, unknown_kind = request(), pb.Call(tag=2)
    later.target.MergeFromString(LATER_FIELD)
    unknown_kind.MergeFromString(LATER_FIELD)
    with pytest.raises(grpc.RpcError) as raised:
        stub.Transfer(later)
    assert from_status(raised.value).reason == "UNSUPPORTED"

    calls = [pb.Call(tag=1, transfer=later), unknown_kind, pb.Call(tag=3)]
    responses = stub.Session(iter([pb.SessionRequest(calls=calls)]))
    reasons = {a.tag: a.error.reason for response in responses for a in response.answers}
    assert reasons == {1: REASON_UNSUPPORTED, 2: REASON_UNSUPPORTED, 3: 0}
    assert group.read("host", [0]) == before


def test_a_worker_does_not_run_a_command_that_it_only_partly_understands():
    command = worker_pb2.Order(copy=worker_pb2.Copy.FromString(LATER_FIELD))
    welcome = worker_pb2.Order(welcome={"silence_limit_s": 60})
    welcome.welcome.MergeFromString(LATER_FIELD)
    joined = threading.Event()

    def link(requests, _):
        yield worker_pb2.LinkResponse(orders=[welcome]).SerializeToString()
        joined.wait(60)
        yield worker_pb2.LinkResponse(orders=[command]).SerializeToString()
        list(requests)

    methods = {"Link": grpc.stream_stream_rpc_method_handler(link)}
    service = grpc.method_handlers_generic_handler("kvferry.v1.WorkerService", methods)
    leader = grpc.server(ThreadPoolExecutor(1), [service])
    port = leader.add_insecure_port("127.0.0.1:0")
    leader.start()
    with LocalCluster(f"127.0.0.1:{port}", stderr=subprocess.PIPE) as cluster:
        worker = cluster.add_worker().wait_ready()
        joined.set()
        assert b"the Order has a field from a later version" in worker.process.stderr.read()
    leader.stop(0)
