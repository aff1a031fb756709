"""A real S3 server that hangs, dies, refuses or has damaged objects costs only hits."""

import contextlib

import pytest

from kvferry import BlockEmpty
from tests.objects.conftest import BLOCK_BYTES, hit_tokens, object_store, upload
from tests.support import frozen, http_get, kvferry, metric, wait_until

pytestmark = pytest.mark.needs("minio")


def change_one_bit(fleet, path, _):
    data = bytearray(fleet.read(path))
    data[BLOCK_BYTES + 100] ^= 1
    fleet.store.put(path, data)


DAMAGE = {
    "truncated": lambda fleet, path, _: fleet.store.put(path, fleet.read(path)[:-BLOCK_BYTES]),
    "emptied": lambda fleet, path, _: fleet.store.put(path, b""),
    "changed": change_one_bit,
    "replaced by another": lambda fleet, path, other: fleet.store.put(path, fleet.read(other)),
    "deleted": lambda fleet, path, _: fleet.store.delete(path),
}


def failed_load(engine, prompt, lease):
    """Load a lease, which must fail. Check the prefix that is said to be good, and the rest."""
    error = lease.load(tables := engine.tables_for(lease)).exception()
    good = error.good_tokens // 4
    engine.check(prompt, error.good_tokens, [tables[0][:good]])
    with pytest.raises(BlockEmpty):
        engine.group.read("device", [tables[0][good]])
    return error


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_ends_the_hit_before_it_and_is_uploaded_again(fleet, damage):
    prompt = upload(fleet.engine(ranks=2), 12)
    engine = fleet.engine(ranks=2)
    wait_until(lambda: object_store(engine).blocks == 12)
    _, _, rank_0, rank_1, *_ = fleet.paths()  # These are the second batch's.
    DAMAGE[damage](fleet, rank_1, rank_0)
    with engine.cache.lookup(prompt).result() as lease:
        error = failed_load(engine, prompt, lease)
    assert (lease.tokens, error.good_tokens) == (48, 16)
    assert (hit_tokens(engine, prompt), object_store(engine).problem) == (16, "")
    upload(engine, 12)
    newcomer = fleet.engine(ranks=2)
    wait_until(lambda: object_store(newcomer).blocks >= 12)
    assert newcomer.reuse(prompt) == 48


@pytest.mark.parametrize("offset", [-1, -20, -60, None])
def test_a_batch_with_a_damaged_end_is_never_a_hit(fleet, offset):
    prompt = upload(fleet.engine(), 12)
    data = bytearray(fleet.read(path := fleet.paths()[1]))
    if offset:
        data[offset] ^= 1
    fleet.store.put(path, data if offset else data[:-1])
    engine = fleet.engine()
    wait_until(lambda: object_store(engine).blocks == 8)
    assert engine.reuse(prompt) == 16


@contextlib.contextmanager
def killed(minio):
    minio.kill()
    try:
        yield
    finally:
        minio.start()


@pytest.mark.parametrize("outage", [frozen, killed])
def test_an_outage_costs_only_hits_and_ends_unaided(fleet, minio, outage):
    prompt, cluster = upload(fleet.engine()), fleet.cluster()
    engine = fleet.engine(cluster, object_store_timeout=1)
    wait_until(lambda: object_store(engine).blocks == 8)
    lease = engine.cache.lookup(prompt).result()
    with outage(minio):
        error = failed_load(engine, prompt, lease)
        assert (error.reason, error.good_tokens, error.settled) == ("IO_ERROR", 0, True)
        lease.release()
        assert hit_tokens(engine, prompt) == 0
        for n in range(24):  # This fills host memory three times.
            local = engine.cache.prompt(range(32), salt=str(n))
            assert engine.store(local, timeout=5).stored == 8
            assert engine.reuse(local) == 32
        assert object_store(engine).problem
        assert metric(cluster.leader, "kvferry_object_store_healthy") == 0
    wait_until(lambda: hit_tokens(engine, prompt))
    assert engine.reuse(prompt) == 32
    wait_until(lambda: not object_store(engine).backlog)
    other = fleet.engine()
    wait_until(lambda: hit_tokens(other, local) == 32)
    assert other.reuse(local) == 32


def test_a_cluster_starts_and_stops_while_the_server_is_frozen(fleet, minio):
    with frozen(minio):
        engine = fleet.engine(drain_timeout=1)
        engine.store(prompt := engine.cache.prompt(range(32)))
        assert engine.reuse(prompt) == 32
        engine.group.workers[0].terminate()
        assert engine.group.workers[0].wait() == 0


@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "bucket"])
def test_a_refusal_is_explained_without_the_credentials(fleet, minio, wrong, monkeypatch, tmp_path):
    secrets = [minio.access_key, minio.secret]
    if wrong != "bucket":
        monkeypatch.setenv(wrong, "wrongcredential")
    url = "s3://absent" if wrong == "bucket" else fleet.url
    with (tmp_path / "log").open("w") as log:
        cluster = fleet.cluster(stderr=log, log_level="debug")
        engine = fleet.engine(cluster, object_store=url, log_level="debug")
    problem = wait_until(lambda: object_store(engine).problem)
    codes = {"bucket": "NoSuchBucket", "AWS_ACCESS_KEY_ID": "InvalidAccessKeyId"}
    assert codes.get(wrong, "SignatureDoesNotMatch") in problem
    wait_until(lambda: "is out of use" in (tmp_path / "log").read_text())
    shown = [kvferry("status", "--json", "--leader", cluster.address).stdout]
    shown += [http_get(daemon.metrics, "/metrics")[1] for daemon in cluster.daemons]
    for text in [*shown, (tmp_path / "log").read_text()]:
        assert [secret for secret in [*secrets, "wrongcredential"] if secret in text] == []
