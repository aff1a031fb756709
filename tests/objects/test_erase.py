"""`kvferry cache erase` removes blocks from a real object store."""

import json
import subprocess

import pytest

from tests.objects.conftest import BLOCK_BYTES, hit_tokens, object_store, upload
from tests.support import KVFERRY, POOLS, kvferry, wait_until

pytestmark = pytest.mark.needs("minio")


def erase(cluster, *flags):
    result = kvferry("cache", "erase", "--leader", cluster.address, "--yes", "--json", *flags)
    return result.returncode, json.loads(result.stdout)["object_stores"]


def found_in_bucket(fleet, engine, prompt):
    """Count the prompt's blocks, on any rank, and its keys that are somewhere in the objects."""
    content = b"".join(map(fleet.read, fleet.paths()))
    by_rank = engine.kv(prompt, len(prompt), range(len(prompt.keys)), 0)
    starts = range(0, len(by_rank[0]), BLOCK_BYTES)
    blocks = [data[at : at + BLOCK_BYTES] for data in by_rank for at in starts]
    return sum(block in content for block in blocks), sum(key in content for key in prompt.keys)


def test_a_tenants_blocks_leave_shared_objects_and_the_others_still_hit(fleet):
    cluster = fleet.cluster(silence_limit=3)
    engine = fleet.engine(cluster, ranks=2)
    wait_until(lambda: not object_store(engine).problem)
    # A batch has four blocks, so the second has two of each tenant.
    alice, bob = (engine.cache.prompt(range(24), salt=salt) for salt in ("alice", "bob"))
    engine.store(alice)
    engine.store(bob)
    wait_until(lambda: not object_store(engine).backlog)
    other_model = fleet.engine(model_id="other")
    alice_elsewhere = upload(other_model, salt="alice")
    assert (len(fleet.paths()), found_in_bucket(fleet, engine, alice)) == (8, (12, 6))

    status, stores = erase(cluster, "--salt=alice")
    assert (status, stores[fleet.url]["removed_bytes"] // BLOCK_BYTES) == (0, 20)
    assert found_in_bucket(fleet, engine, alice) == (0, 0)
    assert found_in_bucket(fleet, other_model, alice_elsewhere) == (0, 0)
    assert found_in_bucket(fleet, engine, bob) == (12, 6)
    wait_until(lambda: object_store(engine).blocks == 6)
    for newcomer in (fleet.engine(cluster, ranks=2, group="new"), fleet.engine(ranks=2)):
        wait_until(lambda newcomer=newcomer: hit_tokens(newcomer, bob) == 24)
        assert (newcomer.reuse(alice), newcomer.reuse(bob)) == (0, 24)


def test_one_groups_erase_spares_other_models_and_a_full_one_spares_only_foreign_objects(fleet):
    cluster = fleet.cluster(silence_limit=3)
    ours, theirs = (fleet.engine(cluster, group=name, model_id=name) for name in ("ours", "theirs"))
    our_prompt, their_prompt = upload(ours, salt="a"), upload(theirs, salt="b")
    fleet.store.put("notes.txt", b"somebody else's")
    assert erase(cluster, "--group=ours")[0] == 0
    assert found_in_bucket(fleet, ours, our_prompt) == (0, 0)
    assert found_in_bucket(fleet, theirs, their_prompt) == (8, 8)
    assert erase(cluster)[0] == 0
    assert fleet.paths() == ["notes.txt"]


def test_damaged_objects_are_deleted_even_by_a_cluster_with_no_open_cache(fleet):
    upload(fleet.engine(), blocks=16, salt="bob")
    *damaged, intact = fleet.paths()
    data = fleet.read(damaged[0])
    for path, content in zip(damaged, (b"", data[:-100], data[:-1] + b"?"), strict=True):
        fleet.store.put(path, content)
    fleet.group(cluster := fleet.cluster(silence_limit=3))
    assert erase(cluster, "--salt=alice")[0] == 0
    assert fleet.paths() == [intact]


def test_a_store_that_the_question_did_not_name_is_reported_and_not_erased(fleet):
    cluster = fleet.cluster(silence_limit=3)
    cluster.add_group(group="without-a-store", **POOLS)
    command = [*KVFERRY, "cache", "erase", "--leader", cluster.address]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stderr.read(5) == "Erase"
        upload(fleet.engine(cluster))
        paths = fleet.paths()
        assert "joined after you were asked" in process.communicate("y\n")[0]
    assert (process.returncode, fleet.paths()) == (1, paths)


def test_an_erase_that_cannot_reach_the_store_fails(fleet, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    fleet.group(cluster := fleet.cluster(silence_limit=3))
    status, stores = erase(cluster)
    assert (status, "AWS_SECRET_ACCESS_KEY" in stores[fleet.url]["error"]) == (1, True)
