"""Rolling upgrades that keep the format of the blocks: new weights, revisions or versions."""

import contextlib
from dataclasses import replace

import pytest

from kvferry import BlockEmpty, Client, FormatMismatch, shared_array
from kvferry_engine.local_cluster import LocalCluster
from tests.engine.engines import BLOCK_BYTES, BLOCK_TOKENS, BLOCKS, FORMAT, Engine
from tests.support import PORT, disk, kvferry, restart, start_groups

WORKER = {"host_size": "1MiB", **PORT}


@pytest.fixture
def start(cluster):
    with contextlib.ExitStack() as stack:
        yield lambda identity, group: stack.enter_context(
            Engine(cluster.address, identity, group.name)
        )


def hand_off(sender, receiver, number):
    sender.compute(number)
    name = f"{sender.cache.pool}-{number}"
    sender.client.offer(name, sender.all_blocks(), timeout=10)
    try:
        assert receiver.client.take(name, receiver.all_blocks()).result().prefilled
    finally:
        receiver.client.decline(name).result()
    receiver.check(number)


@contextlib.contextmanager
def plain_cache(client, group, model_id):
    """Attach and open the cache as a program that knows of no identities."""
    memory, format = shared_array((BLOCKS, BLOCK_BYTES)), replace(FORMAT, model_id=model_id)
    with client.attach("plain", memory, group=group.name, format=format):
        yield client.open_cache(group.name, pool="plain").result()


def test_engines_share_by_identity_whatever_their_groups_held_first(new_group, start, client):
    veteran, fresh = new_group(**WORKER), new_group(**WORKER)
    old = start("old", veteran)
    old.store(1)
    new_here, new_there, old_there = start("new", veteran), start("new", fresh), start("old", fresh)
    assert [group.state().format.model_id for group in (veteran, fresh)] == ["old", "new"]

    assert (new_here.load(1), new_there.load(1), old_there.load(1)) == (0, 0, BLOCKS)
    new_here.store(1)
    new_there.store(2)
    assert (new_there.load(1), new_here.load(2), old.load(1)) == (BLOCKS,) * 3
    assert old.load(2) == 0

    hand_off(new_here, new_there, 3)
    hand_off(old_there, old, 4)
    for number, receiver in enumerate((new_here, new_there), 5):
        with pytest.raises(FormatMismatch, match="identity 'old', and this one has 'new'"):
            hand_off(old, receiver, number)

    located = client.locate(new_there.prompt(1), group=fresh.name).result()
    assert located == {veteran.name: BLOCKS * BLOCK_TOKENS, fresh.name: 0}


def test_the_state_and_the_status_show_each_engines_identity(new_group, start, cluster):
    group = new_group(**WORKER)
    pools = {start(identity, group).cache.pool: identity for identity in ("old", "new")}
    assert {name: pool.identity for name, pool in group.state().pools.items()} == pools | {
        "host": ""
    }
    shown = kvferry("status", f"--leader={cluster.address}").stdout
    assert all(f"engine {name}: identity {identity}" in shown for name, identity in pools.items())


def test_a_plain_client_stays_within_its_model_id_beside_engines_that_do_not(
    new_group, start, client
):
    first, second = new_group(**WORKER), new_group(**WORKER)
    for identity, group in [("a", first), ("b", second), ("b", first)]:
        start(identity, group)
    with plain_cache(client, first, "a") as ours, plain_cache(client, second, "b") as theirs:
        prompt = theirs.prompt(range(BLOCKS * BLOCK_TOKENS))
        theirs.store(prompt, range(BLOCKS)).result()
        assert ours.lookup(prompt).result().tokens == 0
        client.offer(first.name, second.blocks("plain", [0]), timeout=10)
        with pytest.raises(FormatMismatch, match="model_id"):
            client.take(first.name, first.blocks("plain", [0])).result()
        client.decline(first.name).result()

        # A mistaken claim about the keys still brings no bytes into a pool with no identity.
        mistaken = client.open_cache(first.name, pool="plain", keys_have_identity=True).result()
        with mistaken.lookup(prompt).result() as lease, pytest.raises(BlockEmpty):
            lease.load(range(BLOCKS)).result()


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"model_id": "named"}, "model_id"),
        pytest.param({"sharing_domain": "apart"}, "sharing_domain", marks=pytest.mark.slow),
    ],
)
def test_an_operators_controls_keep_even_equal_engines_apart(new_group, start, settings, field):
    groups = new_group(**WORKER), new_group(**WORKER, **settings), new_group(**WORKER, **settings)
    outside, inside, also_inside = (start("same", group) for group in groups)
    outside.store(1)
    inside.store(2)
    assert (inside.load(1), outside.load(2), also_inside.load(2)) == (0, 0, BLOCKS)
    with pytest.raises(FormatMismatch) as raised:
        hand_off(outside, inside, 3)
    assert raised.value.metadata["field"] == field


@pytest.mark.slow
def test_a_disk_pool_from_before_identities_serves_a_rollback_in_another_group(tmp_path):
    with LocalCluster() as cluster, Client(cluster.address) as client:
        veteran, fresh = start_groups(
            cluster, client, 1, veteran=WORKER | disk(tmp_path), fresh=WORKER
        )
        with Engine(cluster.address, "old", "fresh") as old:
            old.compute(1)
            memory, format = old.memory[0], replace(FORMAT, model_id="first")
            with client.attach("released", memory, group="veteran", format=format):
                cache = client.open_cache("veteran", pool="released").result()
                cache.store(old.prompt(1), range(BLOCKS)).result()
        veteran.workers[0].terminate()
        veteran.workers[0].wait()
        for daemon in (cluster.leader, *veteran.workers, *fresh.workers):
            restart(daemon)
        with Engine(cluster.address, "new", "fresh") as new:
            new.store(1)
        client.wait_ready("veteran")
        with Engine(cluster.address, "old", "fresh") as rolled_back:
            assert rolled_back.load(1) == BLOCKS
