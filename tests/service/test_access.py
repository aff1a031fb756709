"""Authentication by token and by TLS, and the checks that keep a daemon from being exposed."""

import json
import os

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvferry
from kvferry import Blocks, Client, Tls
from kvferry.protocol.channels import Endpoint
from kvferry_engine.local_cluster import DaemonExited, LocalCluster
from tests import support
from tests.support import ANY_PORT, POOLS, Group, http_get, metric, up

TOKEN = "the-right-token"
SERVICES = [
    "/kvferry.v1.TransferService/GetState",
    "/kvferry.v1.WorkerService/Fetch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a trusted CA and certificate ("our"), and an untrusted pair ("strange")."""
    folder = tmp_path_factory.mktemp("certificates")
    for owner in ("our", "strange"):
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1", "leader.test")
        authority.cert_pem.write_to_path(folder / f"{owner}-ca")
        certificate.cert_chain_pems[0].write_to_path(folder / f"{owner}-cert")
        certificate.private_key_pem.write_to_path(folder / f"{owner}-key")
    return folder


def identity(files, owner="our", prefix=""):
    return {prefix + part: files / f"{owner}-{part}" for part in ("cert", "key")}


@pytest.fixture(scope="module")
def locked(files):
    """A cluster that requires a token and mutual TLS. Its daemons log to `files / "log"`."""
    own = {"token": TOKEN, "log_level": "debug", **identity(files, prefix="tls_")}
    with (files / "log").open("ab") as log:
        with LocalCluster(stderr=log, tls_client_ca=files / "our-ca", **own) as cluster:
            cluster.add_group(tls_ca=files / "our-ca", **own, **POOLS)
            yield cluster


@pytest.fixture
def right(files):
    return Tls(ca=files / "our-ca", **identity(files))


def code_of(endpoint, method):
    with endpoint.connect() as channel:
        try:
            list(channel.stream_stream(method)(iter([b""]), metadata=endpoint.metadata, timeout=30))
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("method", SERVICES)
def test_each_service_needs_the_token(locked, right, method):
    before = metric(locked.leader, "kvferry_unauthenticated_calls_total")
    for token in (None, "wrong", TOKEN[:-1], TOKEN + "x"):
        assert code_of(Endpoint(locked.address, token, right), method).name == "UNAUTHENTICATED"
    assert metric(locked.leader, "kvferry_unauthenticated_calls_total") == before + 4
    assert code_of(Endpoint(locked.address, TOKEN, right), method).name in {"OK", "NOT_FOUND"}


@pytest.mark.parametrize("method", SERVICES)
def test_each_service_needs_the_right_certificate(locked, files, method):
    ours = files / "our-ca"
    for tls in (None, Tls(ca=ours), Tls(ca=ours, **identity(files, "strange"))):
        assert code_of(Endpoint(locked.address, TOKEN, tls), method).name == "UNAVAILABLE"


def test_a_caller_verifies_the_leaders_certificate(locked, files):
    def code(**tls):
        endpoint = Endpoint(locked.address, TOKEN, Tls(**tls, **identity(files)))
        return code_of(endpoint, SERVICES[0]).name

    assert code(ca=files / "strange-ca") == "UNAVAILABLE"
    assert code(ca=files / "our-ca", server_name="other.test") == "UNAVAILABLE"
    assert code(ca=files / "our-ca", server_name="leader.test") == "OK"


def test_health_needs_no_token(locked, right):
    with Endpoint(locked.address, tls=right).connect() as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_client_with_the_wrong_token_is_told_so(locked, right):
    with Client(locked.address, token="wrong", tls=right) as client:
        error = client.transfer(Blocks("device", [0]), Blocks("host", [0])).exception()
        assert (error.reason, error.settled) == ("UNAUTHENTICATED", True)
        with pytest.raises(kvferry.Unauthenticated):
            client.wait_ready(timeout=60)


def test_a_worker_with_the_wrong_token_exits(locked, files):
    tls = {"tls_ca": files / "our-ca", **identity(files, prefix="tls_")}
    with pytest.raises(DaemonExited):
        locked.add_worker(group="intruder", token="wrong", **tls).wait_ready()


def test_transfers_work_and_are_logged_by_id_on_both_sides_with_no_secret(locked, files, right):
    with Client(locked.address, token=TOKEN, tls=right) as client:
        group = Group(client, locked.workers)
        data = group.fill("device", [0])
        result = group.copy("device", [0], "host", [0]).result()
        assert group.read("host", [0]) == data
    log = (files / "log").read_text()
    lines = [json.loads(line) for line in log.splitlines() if not line.startswith("kvferry: ")]
    loggers = [line["logger"] for line in lines if line.get("transfer") == result.transfer_id]
    assert sorted(loggers) == ["kvferry.leader", "kvferry.worker"]
    assert TOKEN not in log + " ".join(map(str, locked.leader.process.args))
    assert TOKEN not in repr(Endpoint("", TOKEN))


@pytest.mark.slow
def test_up_and_the_commands_take_a_token_file_with_a_bom_and_crlf(files, tmp_path):
    (file := tmp_path / "token").write_text(f"{TOKEN}\n\n", "utf-8-sig", newline="\r\n")
    tls = [f"--tls-{part}={files}/our-{part}" for part in ("ca", "cert", "key")]
    with up(f"--token-file={file}", *tls) as (_, line):
        status = "status", f"--leader={line['address']}", tls[0]
        assert "UNAUTHENTICATED" in support.kvferry(*status).stderr
        assert "ready" in support.kvferry(*status, env=os.environ | {"KVFERRY_TOKEN": TOKEN}).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("leader --listen 0.0.0.0:0", "--listen 0.0.0.0:0 reaches beyond"),
        ("leader --listen [::]:0 --tls-cert our-cert --tls-key our-key", "--insecure"),
        ("leader --metrics 0.0.0.0:0", "--metrics 0.0.0.0:0 reaches beyond"),
        ("worker --metrics 0.0.0.0:0", "--insecure"),
        ("up --worker-metrics 0.0.0.0:0", "--insecure"),
        ("leader --token-file /dev/null", "a token is 1 to"),
        ("leader --tls-cert our-cert --tls-key strange-key", "KEY_VALUES_MISMATCH"),
        ("leader --tls-client-ca our-ca", "needs the leader's own"),
        ("worker --tls-ca missing", "cannot read missing"),
    ],
)
def test_a_daemon_that_would_be_exposed_does_not_start(cluster, files, arguments, cause):
    command, *flags = arguments.split()
    safe = [f"--leader={cluster.address}"] if command == "worker" else ANY_PORT
    result = support.kvferry(command, *safe, *flags, cwd=files)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in line


def test_names_chosen_by_callers_never_become_metric_labels(cluster, group):
    def provoke(name):
        Group(group.client, [], name).copy(name, [0], "host", [0]).exception()
        group.copy(name, [0], "host", [0], request_id=name).exception()
        with group.client.attach(name, kvferry.shared_array((1, POOLS["block_bytes"]))):
            pages = [http_get(d.metrics, "/metrics")[1] for d in (cluster.leader, group.workers[0])]
        assert name not in "".join(pages)

    for serial in range(3):
        provoke(f"made-up-{serial}")
