"""Which errors make a real worker reconnect, and which make it exit. Most use a fake leader."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from kvferry import LimitExceeded, RankTaken
from kvferry.errors import decode_error
from kvferry.protocol.status import to_status
from kvferry.v1 import worker_pb2 as pb
from kvferry.v1 import worker_pb2_grpc
from kvferry.validation.ids import as_ids
from kvferry_engine.local_cluster import Daemon, LocalCluster
from tests.support import metric, restart, wait_until

BARE_STATUSES = [code for code in grpc.StatusCode if code != grpc.StatusCode.OK]


class FakeLeader(worker_pb2_grpc.WorkerServiceServicer):
    """Ends each stream with the next of `refusals`. When none is left, it sends `commands`."""

    def __init__(self):
        self.refusals, self.commands, self.reports = [], [], queue.Queue()

    def Link(self, requests, context):
        if self.refusals:
            next(requests)  # As a real leader does. Otherwise a failed write may hide the status.
            code, message, *details = self.refusals.pop(0)
            context.set_trailing_metadata(details[0] if details else ())
            context.abort(code, message)
        yield pb.LinkResponse(orders=[pb.Order(welcome={"silence_limit_s": 60})])
        yield pb.LinkResponse(orders=self.commands)
        for request in requests:
            for notice in request.notices:
                if notice.HasField("report"):
                    self.reports.put(notice.report)

    def Fetch(self, request, context):
        context.abort(BARE_STATUSES[request.stamp % 100], "not now")

    def Deliver(self, requests, context):
        context.abort(BARE_STATUSES[next(requests).stamp % 100], "not now")


@pytest.fixture
def start_worker():
    server, workers = grpc.server(ThreadPoolExecutor(8)), []

    def start(leader):
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(leader, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        settings = {"leader": address, "block_bytes": 64, "host_size": 6400}
        workers.append(Daemon("worker", settings))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
    server.stop(None).wait()


def limit_exceeded(limit):
    return to_status(LimitExceeded("too many", limit=limit))


@pytest.mark.parametrize(
    "codes",
    [
        pytest.param([grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNIMPLEMENTED], id="two"),
        pytest.param(BARE_STATUSES, id="all", marks=pytest.mark.slow),
    ],
)
def test_a_worker_survives_bare_grpc_statuses_and_limits_on_load(start_worker, codes):
    leader = FakeLeader()
    leader.refusals = [
        *((code, "not now") for code in codes),
        limit_exceeded("workers"),
        limit_exceeded("groups"),
    ]
    stamps = {100 + index for index in range(len(BARE_STATUSES))}
    stamps |= {stamp + 100 for stamp in stamps}
    for stamp in stamps:
        blocks = pb.LocalBlocks(pool="host", ids=as_ids([stamp % 100]).tobytes())
        side = {"target": blocks} if stamp < 200 else {"source": blocks, "source_stamps": bytes(8)}
        leader.commands.append(pb.Order(copy=pb.Copy(stamp=stamp, timeout_s=60, **side)))
    worker = start_worker(leader).wait_ready(30)
    reports = [leader.reports.get(timeout=30) for _ in stamps]
    assert {report.stamp for report in reports} == stamps
    assert all("not now" in str(decode_error(report.error)) for report in reports)
    assert (leader.refusals, worker.process.poll()) == ([], None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal", [limit_exceeded("blocks_per_pool"), to_status(RankTaken("it is held"))]
)
def test_a_refusal_that_retrying_cannot_fix_ends_a_worker(start_worker, refusal):
    leader = FakeLeader()
    leader.refusals = [refusal]
    worker = start_worker(leader)
    wait_until(lambda: worker.process.poll() is not None)
    assert worker.wait() == 2


@pytest.mark.slow
def test_a_worker_whose_tls_file_is_gone_at_reconnect_joins_once_it_is_back(tmp_path):
    authority, ca, pair, log = trustme.CA(), tmp_path / "ca", tmp_path / "pair", tmp_path / "log"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    with (
        log.open("a") as stderr,
        LocalCluster(stderr=stderr, tls_cert=pair, tls_key=pair) as cluster,
    ):
        [worker] = cluster.add_group(tls_ca=ca, host_size="1m")
        ca.unlink()
        restart(cluster.leader)
        wait_until(lambda: f"cannot read {ca}" in log.read_text())
        authority.cert_pem.write_to_path(ca)
        wait_until(lambda: metric(worker, "kvferry_worker_joined"))
