"""A real leader's KV events, as a subscriber sees them."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry import AsyncClient, InvalidRequest, Media
from kvferry.client.core import ClientCore
from tests.cache.engine import Engine
from tests.events.router import DISK, HOST
from tests.events.subscriber import (
    Subscriber,
    add_group,
    endpoints,
    pools,
    publishing,
    wait_until_offloaded,
    wait_until_saved,
)
from tests.network import in_loopback_network
from tests.support import (
    ANY_PORT,
    ROOT,
    documented_cluster,
    kvferry,
    listening_ports,
    metric,
    restart,
    wait_until,
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    with publishing(folder) as (cluster, client):
        yield cluster, add_group(cluster, client, **pools(folder / "disk"))


@pytest.fixture
def engine(shared):
    return Engine(shared[1], send_tokens=True, reset=True, policy="lru")


@pytest.fixture
def subscriber(shared, engine):
    with Subscriber(endpoints(shared[0].leader)) as subscriber:
        subscriber.wait_for(lambda router: subscriber.events and not router.blocks)
        yield subscriber


def test_a_block_that_is_evicted_from_host_memory_is_still_found_on_disk(engine, subscriber):
    engine.store(engine.cache.prompt(range(16)))
    wait_until_offloaded(engine.group)
    subscriber.wait_for(lambda router: router.overlap(range(16), media=[HOST]) == 16)
    engine.store(engine.cache.prompt(range(100, 164)))
    subscriber.wait_for(lambda router: router.overlap(range(100, 164)) == 64)
    overlaps = [subscriber.router.overlap(range(16), media=[medium]) for medium in (HOST, DISK)]
    assert overlaps == [0, 16]
    assert engine.reuse(engine.cache.prompt(range(16))) == 16


def test_routers_see_the_stated_salt_and_adapter_and_nothing_that_tokens_do_not_explain(
    engine, subscriber
):
    prompts = [
        {"salt": "plain", "adapter": "sql"},
        {"salt": '["identity", "t"]', "adapter": b"digest", "cache_salt": "t", "lora_name": "chat"},
        {"salt": '["identity", ""]', "cache_salt": "", "media": [Media(5, 2, "image")]},
        {"salt": b"bytes"},
        {"salt": "x" * 257},
        {"salt": "\ud800"},
    ]
    for options in prompts:
        assert engine.store(engine.cache.prompt(range(8), **options)).stored == 2
    engine.store(engine.cache.prompt(range(100, 106)), partial_block=True)
    subscriber.wait_for(lambda router: router.overlap(range(100, 106)) == 4)
    router = subscriber.router
    assert router.overlap(range(8), cache_salt="plain", lora_name="sql") == 8
    assert router.overlap(range(8), cache_salt="t", lora_name="chat") == 8
    assert (router.overlap(range(8)), len(router.blocks[HOST, 0])) == (4, 6)


def test_a_sequence_is_published_as_it_grows_through_an_async_client(shared, engine, subscriber):
    (table,) = engine.compute(engine.cache.prompt(range(12)))

    async def decode():
        async with AsyncClient(shared[0].address) as client:
            cache = await client.open_cache(block_tokens=4, send_tokens=True)
            sequence = cache.sequence(cache.prompt(range(4)))
            await sequence.step(4, [table])
            await sequence.step(12, None, new_tokens=range(4, 12))

    asyncio.run(decode())
    subscriber.wait_for(lambda router: router.overlap(range(12)) == 12)


def test_tokens_are_sent_only_when_asked_to_and_a_hit_supplies_those_that_are_missing(
    shared, engine, subscriber, monkeypatch
):
    with_tokens, send = [], ClientCore.send_request

    def record(core, request, *arguments):
        if request.store.HasField("tokens") or request.lookup.HasField("tokens"):
            with_tokens.append(request.WhichOneof("call"))
        return send(core, request, *arguments)

    monkeypatch.setattr(ClientCore, "send_request", record)
    quiet, prompt = Engine(engine.group), engine.cache.prompt(range(12))
    quiet.store(prompt)
    assert (quiet.reuse(prompt), with_tokens) == (12, [])
    assert metric(shared[0].leader, "kvferry_kv_events_unknown_blocks", group="default") == 3
    assert [engine.reuse(prompt), engine.reuse(prompt), with_tokens] == [12, 12, ["lookup"]]
    subscriber.wait_for(lambda router: router.overlap(range(12)) == 12)
    assert metric(shared[0].leader, "kvferry_kv_events_known_blocks", group="default") == 3


def test_bad_arguments_are_refused_at_once(engine):
    with pytest.raises(InvalidRequest, match="send_tokens"):
        engine.group.client.open_cache(send_tokens="yes")
    with pytest.raises(InvalidRequest, match="lora_name"):
        engine.cache.prompt(range(4), lora_name=b"sql")


def test_each_group_has_its_own_endpoint_and_topic(shared, engine, subscriber):
    cluster, group = shared
    other = Engine(add_group(cluster, group.client, "default-2", **pools()), send_tokens=True)
    found = endpoints(cluster.leader, "default-2")
    with Subscriber(found, topic=found["topic"].encode()) as theirs:
        theirs.live.connect(endpoints(cluster.leader)["endpoint"])  # Its topic is filtered out.
        engine.store(engine.cache.prompt(range(8)))
        other.store(other.cache.prompt(range(100, 108)))
        subscriber.wait_for(lambda router: router.overlap(range(8)) == 8)
        theirs.wait_for(lambda router: router.overlap(range(100, 108)) == 8)
        assert (subscriber.router.overlap(range(100, 108)), theirs.router.overlap(range(8))) == (
            0,
            0,
        )


@pytest.mark.slow
def test_old_and_new_subscribers_know_just_what_has_survived_a_restart(tmp_path):
    first, second = range(700_000, 700_016), range(100, 108)
    with (
        (tmp_path / "log").open("w+") as log,
        publishing(tmp_path, stderr=log, log_level="debug") as (cluster, client),
    ):
        group = add_group(cluster, client, **pools(tmp_path / "disk"))
        engine = Engine(group, send_tokens=True, spare_disk=True, policy="lru")
        for tokens in (first, second):
            engine.store(engine.cache.prompt(tokens, salt="secret"))

        def expect(subscriber, *overlaps, media=(HOST, DISK)):
            query = {"cache_salt": "secret", "media": media}
            subscriber.wait_for(
                lambda router: (
                    overlaps == tuple(router.overlap(t, **query) for t in (first, second))
                )
            )

        with Subscriber(found := endpoints(cluster.leader)) as old:
            expect(old, 16, 8, media=[HOST])
            wait_until_saved(cluster.leader)
            restart(cluster.leader)
            client.wait_ready()
            assert endpoints(cluster.leader) == found
            wait_until(lambda: metric(cluster.leader, "kvferry_kv_events_known_blocks") == 6)

            # Only this leader offloads the first prompt, though it has never been sent its tokens.
            engine.cache.lookup(engine.cache.prompt(first, salt="secret").keys).result().release()
            expect(old, 16, 0, media=[DISK])
            expect(old, 16, 8)

            wait_until_saved(cluster.leader)
            for daemon in cluster.daemons:
                daemon.kill()
            with (tmp_path / "events/default.tokens").open("ab") as file:
                file.write(b"half of a frame")
            cluster.leader.start()
            expect(old, 0, 0)  # No worker has come back yet.
            cluster.workers[0].start()
            expect(old, 16, 0)
            with Subscriber(found) as new:
                expect(new, 16, 0)
                assert new.router.blocks == old.router.blocks
        log.seek(0)
        assert not any(text in line for line in log for text in ("secret", "700001"))
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "events").iterdir()} == {0}
    token_bytes = b"".join(token.to_bytes(4, "little") for token in first[:4])
    holders = [p for p in tmp_path.rglob("*") if p.is_file() and token_bytes in p.read_bytes()]
    assert holders == [tmp_path / "events/default.tokens"]


@pytest.mark.slow
def test_a_leader_that_has_lost_the_tokens_publishes_each_prompt_again_when_it_is_hit(tmp_path):
    with publishing(tmp_path) as (cluster, client):
        engine = Engine(add_group(cluster, client, **pools()), send_tokens=True)
        engine.store(prompt := engine.cache.prompt(range(16)))
        with Subscriber(endpoints(cluster.leader)) as subscriber:
            subscriber.wait_for(lambda router: router.overlap(range(16)) == 16)
            cluster.leader.terminate()
            assert cluster.leader.wait() == 0
            (tmp_path / "events/default.tokens").unlink()
            cluster.leader.start()
            cluster.leader.wait_ready()
            client.wait_ready()
            subscriber.wait_for(lambda router: not router.blocks)
            assert metric(cluster.leader, "kvferry_kv_events_unknown_blocks") == 4
            assert engine.reuse(prompt) == 16
            subscriber.wait_for(lambda router: router.overlap(range(16)) == 16)


@pytest.mark.slow
def test_a_frozen_subscriber_delays_nothing_and_catches_up_when_it_reads_again(tmp_path):
    block_tokens, prompts = 1 << 15, 12  # Each block is then a batch of 160 kB.
    with publishing(tmp_path) as (cluster, client):
        group = add_group(cluster, client, **pools(host=32))
        cache = group.open_cache(block_tokens=block_tokens, send_tokens=True)
        group.fill("device", range(32))
        found = endpoints(cluster.leader)
        with Subscriber(found, rcvhwm=1, rcvbuf=4096) as frozen, Subscriber(found) as awake:
            frozen.wait_for(lambda _: frozen.events)
            for start in range(1 << 20, (1 << 20) + prompts):
                tokens = range(start, start + 32 * block_tokens)
                cache.store(cache.prompt(tokens), range(32), timeout=10).result()
                awake.wait_for(lambda r, t=tokens: r.overlap(t, block_tokens) == len(t))
                awake.events.clear()
            snapshots = metric(cluster.leader, "kvferry_kv_events_snapshots_total")
            frozen.wait_for(
                lambda router: frozen.events.clear() or router.blocks == awake.router.blocks
            )
            assert metric(cluster.leader, "kvferry_kv_events_snapshots_total") > snapshots


@in_loopback_network
@pytest.mark.slow
def test_a_token_is_not_enough_to_publish_beyond_this_machine():
    environment = os.environ | {"KVFERRY_TOKEN": "token"}
    result = kvferry("leader", *ANY_PORT, "--kv-events", "0.0.0.0:0", env=environment)
    assert (result.returncode, "neither a token nor TLS" in result.stderr) == (2, True)


@in_loopback_network
@pytest.mark.slow
def test_the_example_in_the_manual_runs():
    """It has a network of its own, because it names its ports."""
    page = (ROOT / "docs/routers.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.S)[0]
    with documented_cluster(page) as address:
        exec(example.replace("127.0.0.1:7420", address), {})


@pytest.mark.slow
@in_loopback_network
def test_a_fixed_port_needs_no_other_setting_and_a_port_that_is_taken_is_tried_again(tmp_path):
    settings = {"kv_events": "0.0.0.0:5557", "kv_events_dir": None, "kv_events_groups": "b,a"}
    with (
        socket.create_server(("127.0.0.1", 5562)) as squatter,
        publishing(tmp_path, insecure=True, **settings) as (cluster, client),
    ):
        engine = Engine(add_group(cluster, client, **pools()), send_tokens=True)
        engine.store(engine.cache.prompt(range(16)))
        squatter.close()
        assert endpoints(cluster.leader, "a") == {
            "endpoint": "tcp://127.0.0.1:5559",
            "replay_endpoint": "tcp://127.0.0.1:5560",
            "topic": "kv@a@",
        }
        assert endpoints(cluster.leader)["endpoint"] == "tcp://127.0.0.1:5561"
        wait_until_saved(cluster.leader)
        restart(cluster.leader)
        with Subscriber(endpoints(cluster.leader)) as subscriber:
            subscriber.wait_for(lambda router: router.overlap(range(16)) == 16)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-events-groups", "a"], "need --kv-events"),
        (["--kv-events", "127.0.0.1:0", "--kv-events-groups", "a,a"], "different names"),
        (["--kv-events", "127.0.0.1:0", "--kv-events-groups", "a,../b"], "not a group name"),
        (["--kv-events", "127.0.0.1:0", "--kv-events-dir", "/dev/null/x"], "cannot keep tokens"),
    ],
)
def test_a_wrong_setting_is_one_line(flags, message):
    result = kvferry("leader", *ANY_PORT, *flags)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_two_leaders_cannot_share_a_folder(shared):
    folder = shared[0].leader.settings["kv_events_dir"]
    result = kvferry("leader", *ANY_PORT, "--kv-events", "127.0.0.1:0", "--kv-events-dir", folder)
    assert (result.returncode, "another leader is using" in result.stderr) == (2, True)


def test_the_extra_is_needed_only_with_the_flag(cluster):
    assert len(listening_ports(cluster.leader)) == 1
    assert "zmq" not in Path(f"/proc/{cluster.leader.pid}/maps").read_text()
    program = "import sys; sys.modules['zmq'] = None; from kvferry_cli.main import main; main()"
    command = [sys.executable, "-c", program, "leader", *ANY_PORT, "--kv-events", "127.0.0.1:0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "`events` extra" in result.stderr) == (2, True)
