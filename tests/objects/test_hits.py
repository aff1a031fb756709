"""Hits from a real S3 server."""

import json
from pathlib import Path

import pytest

from kvferry import FullAttention, SlidingWindow
from tests.objects.conftest import BLOCK_BYTES, POOLS, hit_tokens, object_store, upload
from tests.release import stored
from tests.support import PORT, disk, kvferry, metric, restart, wait_until

pytestmark = pytest.mark.needs("minio")


@pytest.mark.parametrize("layers", [[FullAttention()], [FullAttention(), SlidingWindow(8)]])
def test_a_new_cluster_hits_after_every_daemon_and_disk_is_gone(fleet, layers, tmp_path):
    cluster = fleet.cluster()
    engine = fleet.engine(cluster, layers, ranks=2, **disk(tmp_path / "a", slot_bytes=BLOCK_BYTES))
    prompt = upload(engine)
    for daemon in cluster.daemons:
        daemon.kill()

    cluster = fleet.cluster()
    engine = fleet.engine(cluster, layers, ranks=2, **disk(tmp_path / "b", slot_bytes=BLOCK_BYTES))
    wait_until(lambda: object_store(engine).blocks == 8 * len(layers))
    assert engine.reuse(prompt) == 32
    labels = {"group": "default", "source": "object_store"}
    assert metric(cluster.leader, "kvferry_cache_source_hit_blocks_total", **labels) == 8
    loaded = metric(cluster.leader, "kvferry_cache_source_loaded_bytes_total", **labels)
    assert loaded == (8 + 2 * (len(layers) - 1)) * 2 * BLOCK_BYTES
    shown = kvferry("status", "--leader", cluster.address).stdout
    assert f"object store {fleet.url}: {8 * len(layers)} blocks" in shown
    assert "hits so far: 8 object store" in shown


def test_two_clusters_that_run_at_once_hit_each_others_blocks(fleet):
    one, other = fleet.engine(), fleet.engine()
    ours, theirs = upload(one, salt="ours"), upload(other, salt="theirs")
    for engine, prompt in ((one, theirs), (other, ours)):
        wait_until(lambda engine=engine: object_store(engine).blocks == 16)
        assert engine.reuse(prompt) == 32
    paths = fleet.paths()
    upload(one, salt="theirs")
    assert (len(paths), fleet.paths()) == (4, paths), "a block is uploaded once, in a full batch"


def test_a_shutdown_uploads_a_batch_that_is_not_full(fleet):
    engine = fleet.engine()
    engine.store(prompt := engine.cache.prompt(range(12)))
    engine.group.workers[0].terminate()
    assert engine.group.workers[0].wait() == 0
    engine = fleet.engine()
    wait_until(lambda: object_store(engine).blocks)
    assert engine.reuse(prompt) == 12


def test_hits_go_on_after_the_leader_restarts(fleet):
    prompt, cluster = upload(fleet.engine()), fleet.cluster()
    engine = fleet.engine(cluster)
    restart(cluster.leader)
    cluster.client.wait_ready()
    wait_until(lambda: object_store(engine).blocks == 8)
    assert engine.reuse(prompt) == 32


def test_a_prefix_that_is_loaded_twice_is_kept_locally(fleet):
    prompt, engine = upload(fleet.engine()), fleet.engine()
    wait_until(lambda: object_store(engine).blocks == 8)
    used = []
    for _ in range(3):
        assert engine.reuse(prompt) == 32
        engine.group.assert_drained()
        used.append(engine.tier("host").used)
    hits = {name: of.hit_blocks for name, of in engine.group.state().cache.sources.items()}
    assert (used, hits) == ([0, 8, 8], {"host": 8, "disk": 0, "peer": 0, "object_store": 16})


def test_a_hit_is_made_of_local_blocks_then_a_peers_and_then_objects(fleet):
    prompt, cluster = upload(fleet.engine()), fleet.cluster()
    ours, peer = (fleet.engine(cluster, group=name, **PORT) for name in "ab")
    ours.store(ours.cache.prompt(range(8)))
    peer.store(peer.cache.prompt(range(20)))
    wait_until(lambda: object_store(ours).blocks == 8)
    assert ours.reuse(prompt) == 32
    cache = ours.group.state().cache
    assert [of.hit_blocks for of in cache.sources.values()] == [2, 0, 3, 3]
    assert cache.borrowed_blocks == 3


def test_another_model_format_or_domain_gets_no_hit(fleet):
    prompt, cluster = upload(fleet.engine()), fleet.cluster()
    differences = {
        "same": {},
        "tuned": {"model_id": "other weights"},
        "apart": {"sharing_domain": "blue"},
        "split": {"ranks": 2},
        "smaller": {"block_bytes": BLOCK_BYTES // 2},
        "windowed": {"layer_groups": [SlidingWindow(64)]},
    }
    engines = {name: fleet.engine(cluster, group=name, **own) for name, own in differences.items()}
    for name, engine in engines.items():
        upload(engine, 4, salt=name)  # It uploads only once it has listed its namespace.
    hits = {name: hit_tokens(engine, prompt) for name, engine in engines.items()}
    assert hits == dict.fromkeys(differences, 0) | {"same": 32}


def test_a_group_that_was_reset_hits_only_what_was_stored_since(fleet):
    cluster = fleet.cluster()
    ours, other = (fleet.engine(cluster, group=name) for name in "ab")
    before = upload(other, salt="before")
    assert ours.reuse(before) == 32
    ours.cache.reset().result()
    after = upload(other, salt="after")
    assert (ours.reuse(before), ours.reuse(after)) == (0, 32)


def test_a_group_that_names_no_model_does_without_the_store(fleet):
    engine = fleet.engine(model_id=None)
    upload(engine)
    assert "--model-id" in object_store(engine).problem
    assert fleet.paths() == []


def test_the_oldest_objects_are_deleted_to_keep_the_size(fleet):
    fleet.store.put("v1/notes.txt", b"not ours")
    engine = fleet.engine(object_store_size=26 * BLOCK_BYTES)
    prompts = [upload(engine, salt=str(n)) for n in range(5)]
    wait_until(lambda: len(fleet.paths()) <= 7)
    wait_until(lambda: 16 <= object_store(engine).blocks <= 24)
    assert object_store(engine).stored_bytes <= 26 * BLOCK_BYTES
    assert "v1/notes.txt" in fleet.paths()
    engine = fleet.engine()
    wait_until(lambda: object_store(engine).blocks)
    assert [engine.reuse(prompts[n]) for n in (0, 1, 3, 4)] == [0, 0, 32, 32]


def test_stripes_are_uploaded_once_and_loaded_whole(fleet, tmp_path):
    model = tmp_path / "config.json"
    model.write_text(json.dumps({"n_layer": 2, "n_head": 1, "n_embd": 512, "dtype": "float16"}))
    block_bytes = 16384
    pools = {"model": model, "model_id": "m", "block_tokens": 4, "stripe_width": 2}
    pools |= {"device_size": 16 * block_bytes, "host_size": 32 * block_bytes}
    writer, reader = (fleet.group(ranks=2, pools=pools) for _ in range(2))
    data = writer.fresh_bytes(4)[0]
    writer.client.write(writer.blocks("device", range(4)), [data, data])
    cache = writer.open_cache()
    cache.store(prompt := cache.prompt(range(16)), range(4)).result()
    cache = reader.open_cache()
    wait_until(lambda: reader.state().cache.object_store.blocks == 4)
    assert 1 < reader.state().cache.object_store.stored_bytes / len(data) < 1.02
    for first in (0, 4, 8):  # The last load is from the stripes that the second one kept.
        with cache.lookup(prompt).result() as lease:
            lease.load(range(first, first + 4)).result()
        assert reader.read("device", range(first, first + 4)) == [data, data]
        reader.assert_drained()
    assert reader.state().cache.sources["host"].hit_blocks == 4


def test_a_group_with_only_a_disk_uploads_and_keeps_blocks(fleet, tmp_path):
    pools = POOLS | {"host_size": 0}
    writer, reader = (
        fleet.engine(pools=pools, **disk(tmp_path / name, slot_bytes=BLOCK_BYTES)) for name in "ab"
    )
    prompt = upload(writer)
    wait_until(lambda: object_store(reader).blocks == 8)
    for _ in range(3):
        assert reader.reuse(prompt) == 32
        reader.group.assert_drained()
    assert reader.group.state().cache.sources["disk"].hit_blocks == 8


@pytest.mark.parametrize(
    "folder", sorted(Path(stored.__file__).parent.glob("objects-*")), ids=lambda f: f.name
)
def test_objects_of_each_released_format_are_hits(fleet, folder, tmp_path):
    for path in folder.rglob("*.*"):
        fleet.store.put(str(path.relative_to(folder)), path.read_bytes())
    with stored.serving(tmp_path, version=2, object_store=fleet.url) as (_, group, cache):
        wait_until(lambda: group.state().cache.object_store.blocks)
        stored.check_objects(group, cache)


def test_the_benchmark_measures_loads_and_leaves_no_objects(fleet):
    result = kvferry("bench", "--object-store", fleet.url, "--quick", "--json")
    (figure,) = json.loads(result.stdout)["figures"]
    assert figure["ratio"] == figure["value"] / figure["baseline"] > 0
    assert fleet.paths() == []


def test_variables_that_were_read_from_files_may_end_in_a_line_feed(fleet, minio, monkeypatch):
    for name, value in (minio.environment | {"AWS_SESSION_TOKEN": ""}).items():
        monkeypatch.setenv(name, f"{value}\n")
    upload(fleet.engine())
    assert len(fleet.paths()) == 2
