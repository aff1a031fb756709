"""`kvferry cache` and `kvferry group forget`, against real daemons."""

import contextlib
import json
import re
import subprocess

import pytest

from kvferry import (
    Client,
    Format,
    FormatMismatch,
    GroupNotReady,
    LeaderLost,
    Prompt,
    WorkerLost,
    shared_array,
)
from kvferry_engine.local_cluster import LocalCluster
from kvferry_vllm import build_prompt
from tests.cache.conftest import SMALL
from tests.cache.engine import Engine
from tests.support import (
    KVFERRY,
    PORT,
    Group,
    disk,
    frozen,
    kvferry,
    metric,
    restart,
    start_groups,
    wait_until,
)

TOKENS = range(32)


@pytest.fixture
def fleet(tmp_path):
    """Two groups that share, of which `a` has two tenants' prompts in memory and on disk."""
    settings = SMALL | PORT | disk(tmp_path, slot_bytes=4096) | {"model_id": "weights"}
    with LocalCluster(silence_limit=3) as cluster, Client(cluster.address) as client:
        cluster.a, cluster.b = map(Engine, start_groups(cluster, client, 2, a=settings, b=settings))
        cluster.alice, cluster.bob = (Prompt(TOKENS, 4, salt=salt) for salt in ("alice", "bob"))
        cluster.a.store(cluster.alice)
        cluster.a.store(cluster.bob)
        cluster.a.group.assert_drained()
        cluster.settings = settings
        cluster.run = lambda *words, **options: kvferry(
            *words, "--leader", cluster.address, **options
        )
        yield cluster


def found_on_disk(folder, engine, prompt):
    """Count the prompt's blocks, on any rank, and its keys that are somewhere in the files."""
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    by_rank = engine.kv(prompt, len(prompt), range(len(prompt.keys)), 0)
    blocks = [data[at : at + 4096] for data in by_rank for at in range(0, len(data), 4096)]
    return sum(block in content for block in blocks), sum(key in content for key in prompt.keys)


@pytest.mark.slow
def test_an_erase_covers_groups_that_join_late_or_while_it_asks(fleet, tmp_path):
    command = [*KVFERRY, "cache", "erase", "--salt=alice", "--leader", fleet.address]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as erase:
        assert erase.stderr.read(5) == "Erase"
        late = Engine(*start_groups(fleet, fleet.a.group.client, 2, late=fleet.settings))
        late.store(fleet.alice)
        with frozen(late.group.workers[0]), frozen(late.group.workers[1]):
            restart(fleet.leader)
            print("y", file=erase.stdin, flush=True)
            assert fleet.a.group.client.wait_ready("a")
        assert "group late: " in erase.communicate()[0]
    assert erase.returncode == 0
    assert found_on_disk(tmp_path, late, fleet.alice) == (0, 0)


@pytest.mark.slow
def test_erasing_a_tenant_leaves_none_of_its_bytes_and_spares_the_others(fleet, tmp_path):
    a, b, alice, bob = fleet.a, fleet.b, fleet.alice, fleet.bob
    for _ in range(2):  # The second load keeps the blocks in b too.
        assert b.reuse(alice) == 32
    wait_until(lambda: b.tier("disk").used == 8)
    b.group.assert_drained()

    reset = fleet.run("cache", "reset", "--salt", "alice", input="y\n")
    assert reset.stdout == "group a: 16 blocks removed\ngroup b: 16 blocks removed\n"
    assert (a.reuse(alice), b.reuse(alice)) == (0, 0)
    assert found_on_disk(tmp_path, a, alice)[0] == 16

    erase = fleet.run("cache", "erase", "--salt", "alice", "--yes", "--json")
    assert json.loads(erase.stdout)["groups"] == {name: {"removed_blocks": 0} for name in "ab"}
    assert found_on_disk(tmp_path, a, alice) == (0, 0)
    assert found_on_disk(tmp_path, a, bob) == (16, 8)
    for worker in a.group.workers:
        restart(worker)
    a.group.wait_for(ready=True)
    assert [a.reuse(alice), a.reuse(bob), b.reuse(bob)] == [0, 32, 32]
    assert a.store(alice).stored == 8
    assert b.reuse(alice) == 32


@pytest.mark.slow
def test_nothing_is_removed_without_consent_and_an_absent_group_is_reported(fleet, tmp_path):
    a = fleet.a
    for answer in ("", "no\n"):
        refused = fleet.run("cache", "erase", input=answer, env={"KVFERRY_YES": "1"})
        assert refused.returncode == 1
        assert "Erase all cached blocks, of every tenant, in a, b? [y/N]" in refused.stderr
    assert fleet.run("cache", "erase", "--yes", "--salt", "").returncode == 2
    unclear = fleet.run("cache", "erase", "--yes", env={"KVFERRY_GROUP": "b"})
    assert (unclear.returncode, "Give --group" in unclear.stderr) == (2, True)
    assert "groups: a, b" in fleet.run("cache", "reset", "--yes", "--group", "c").stderr
    assert fleet.run("cache", "reset", "--yes", "--group", "b").returncode == 0
    assert a.reuse(fleet.alice) == 32

    assert (
        "still has workers, of ranks [0, 1]" in fleet.run("group", "forget", "--group", "b").stderr
    )
    for worker in fleet.b.group.workers:
        worker.kill()
    fleet.b.group.wait_for(workers={})
    partly = fleet.run("cache", "erase", "--yes")
    assert (partly.returncode, "blocks may be left in b" in partly.stderr) == (1, True)
    assert partly.stdout.startswith("group a: 32 blocks removed\ngroup b: failed: ")
    assert [found_on_disk(tmp_path, a, each) for each in (fleet.alice, fleet.bob)] == [(0, 0)] * 2

    assert metric(fleet.leader, "kvferry_group_ranks", group="b") == 2
    forgotten = fleet.run("group", "forget", "--group", "b", "--json")
    assert json.loads(forgotten.stdout) == {"forgotten": "b"}
    assert metric(fleet.leader, "kvferry_group_ranks", group="b") == 0
    assert fleet.run("cache", "erase", "--yes").returncode == 0


@pytest.mark.slow
def test_explain_shows_each_tier_and_group_and_what_ends_the_match(fleet):
    longer = ",".join(map(str, range(42)))
    shown = fleet.run("cache", "explain", "--group=b", "--salt=bob", "--tokens", longer).stdout
    assert "group b would hit 8 of 10 blocks of 4 tokens" in shown
    assert "The next block, from token 32, was never stored" in shown
    rows = re.findall(r"^ +(\w) +(\w+) +(\d+) +(\d+)", shown, re.M)
    assert list(map(" ".join, rows)) == ["b host 0 0", "b disk 0 0", "a host 8 8", "a disk 8 8"]

    def explain(*flags, **options):
        return fleet.run("cache", "explain", "--group=a", "--json", *flags, **options)

    keys = " ".join(key.hex() for key in fleet.alice.keys)
    tokenized = "\ufeff" + json.dumps({"count": 32, "tokens": list(TOKENS)}, indent=1)
    assert json.loads(explain("--keys", keys).stdout)["hit_blocks"] == 8
    assert (
        json.loads(explain("--tokens=-", "--salt=bob", input=tokenized).stdout)["hit_blocks"] == 8
    )
    for flags, cause in [
        (["--tokens=1,two"], "not 'two'"),
        (["--tokens=9999999999"], "fit 32 bits"),
        (["--keys=xyz"], "hexadecimal"),
        (["--keys=abcd"], "16 bytes or more"),
        (["--tokens=[]"], "got nothing"),
        ([], "either --tokens or --keys"),
    ]:
        assert cause in explain(*flags).stderr

    assert fleet.a.reuse(Prompt(TOKENS, 4, salt="new")) == 0
    assert metric(fleet.leader, "kvferry_cache_missed_blocks_total", reason="not_stored") == 8
    assert "misses so far: 8 not stored" in fleet.run("status").stdout


@pytest.mark.slow
def test_explain_first_says_why_another_groups_blocks_cannot_be_used(fleet):
    no_data_port = fleet.settings | {"peer_listen": None}
    holder = Engine(*start_groups(fleet, fleet.a.group.client, 2, c=no_data_port))
    holder.store(Prompt(TOKENS, 4, salt="carol"))
    shown = fleet.run("cache", "explain", "--group=b", "--salt=carol", f"--tokens={list(TOKENS)}")
    assert shown.stdout.splitlines()[1].startswith("More of it is in group c, but rank")


@pytest.mark.slow
def test_explain_and_erase_know_a_vllm_engines_keys_and_erase_deletes_earlier_formats(tmp_path):
    with LocalCluster(silence_limit=0.5) as cluster, Client(cluster.address) as client:
        cluster.add_group(host_size=1 << 20, disk_size=1 << 20, disk_dir=tmp_path)

        def attach(block_bytes):
            memory, format = shared_array((8, block_bytes)), Format(model_id="id", block_tokens=4)
            with contextlib.suppress(FormatMismatch, GroupNotReady, WorkerLost, LeaderLost):
                return client.attach("vllm-0", memory, format=format, identity="id")

        def store():
            cache = client.open_cache(pool="vllm-0").result()
            cache.store(build_prompt(TOKENS, "id", 4, cache_salt="alice"), list(range(8))).result()
            Group(client, []).assert_drained()

        def run(*words):
            result = kvferry("cache", *words, "--leader", cluster.address, "--salt=alice", "--json")
            return json.loads(result.stdout)

        with attach(4096):
            store()
        with wait_until(lambda: attach(8192)):
            store()
            assert len(list(tmp_path.glob("*@*"))) == 2
            tokens = f"--tokens={list(TOKENS)}"
            assert run("explain", tokens)["hit_blocks"] == 8
            assert run("erase", "--yes")["groups"] == {"default": {"removed_blocks": 16}}
            assert run("explain", tokens)["reason"] == "reset"
        assert not list(tmp_path.glob("*@*"))
