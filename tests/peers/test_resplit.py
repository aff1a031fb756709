"""Transfers, handoffs and hits between groups that split one model in different ways."""

import contextlib
import itertools

import numpy as np
import pytest

import kvferry
from kvferry import Client, Format, Prompt, Shard
from kvferry_engine.local_cluster import LocalCluster
from tests.peers.models import EIGHT_HEADS, LATENT, TOKENS, TWO_HEADS, Model
from tests.support import PORT, frozen, metric, restart, start_groups, wait_until

KINDS = "device", "host", "disk"
IDS, OTHER_IDS = [5, 0, 9, 3], [2, 7, 1, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "stripe_width"), [(EIGHT_HEADS, None), (TWO_HEADS, 2), (LATENT, 8)], ids=str
)
def test_every_rank_gets_its_slice_of_the_whole_tensor(model, stripe_width, tmp_path):
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        groups = {
            ranks: model.start(cluster, client, tmp_path, ranks, stripe_width=stripe_width)
            for ranks in (1, 2, 4, 8)
        }
        routes = itertools.product(itertools.permutations(groups, 2), KINDS, KINDS)
        for seed, ((theirs, ours), source, target) in enumerate(routes):
            sender, receiver, kv = groups[theirs], groups[ours], model.random_kv(4, seed)
            client.write(sender.blocks("device", range(10, 14)), model.cut(kv, theirs))
            sender.copy("device", range(10, 14), source, IDS)
            sender.send(source, IDS, receiver, target, OTHER_IDS)
            receiver.copy(target, OTHER_IDS, "device", range(20, 24))
            assert receiver.read("device", range(20, 24)) == model.cut(kv, ours), (theirs, ours)
        for group in groups.values():
            group.assert_drained()


@pytest.fixture(scope="module")
def one_and_two(transport, private_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        yield [EIGHT_HEADS.start(cluster, client, folder, n, **transport) for n in (1, 2)]


@pytest.fixture(params=["one to two", "two to one"])
def unequal(one_and_two, request):
    yield one_and_two[:: 1 if request.param == "one to two" else -1]
    for group in one_and_two:
        group.assert_drained()


def cut(kv, group):
    return EIGHT_HEADS.cut(kv, len(group.workers))


@pytest.mark.parametrize(("source", "target"), [("device", "host"), ("disk", "disk")])
def test_a_transfer_is_split_anew(unequal, source, target):
    (sender, receiver), kv = unequal, EIGHT_HEADS.random_kv(4, seed=len(source))
    sender.client.write(sender.blocks(source, IDS), cut(kv, sender))
    result = sender.send(source, IDS, receiver, target, OTHER_IDS).result()
    assert result.bytes == kv.nbytes
    assert receiver.read(target, OTHER_IDS) == cut(kv, receiver)
    sender.assert_drained()
    for worker in sender.workers:
        assert not metric(worker, "kvferry_worker_transfers_total", outcome="cancelled")


def test_a_handoff_is_split_anew(unequal):
    (sender, receiver), kv = unequal, EIGHT_HEADS.random_kv(4, seed=1)
    sender.client.write(sender.blocks("device", IDS), cut(kv, sender))
    offer = sender.client.offer(sender.name, sender.blocks("device", IDS))
    take = sender.client.take(sender.name, receiver.blocks("device", [4, 6]), places=[3, 1])
    assert (take.result().prefilled, offer.result().taken) == (True, True)
    assert receiver.read("device", [4, 6]) == cut(kv[[3, 1]], receiver)


def test_a_hit_is_split_anew_and_a_router_sees_both_groups(unequal):
    (sender, receiver), kv = unequal, EIGHT_HEADS.random_kv(4, seed=2)
    reserved = {"reserved_host_blocks": 12, "reserved_disk_blocks": 12, "block_tokens": TOKENS}
    theirs, ours = (group.open_cache(**reserved) for group in unequal)
    prompt = Prompt(range(4 * TOKENS), TOKENS, salt=sender.name)
    sender.client.write(sender.blocks("device", IDS), cut(kv, sender))
    theirs.store(prompt, IDS).result()
    with ours.lookup(prompt).result() as lease:
        assert lease.load(OTHER_IDS).result().good_tokens == 4 * TOKENS
    assert receiver.read("device", OTHER_IDS) == cut(kv, receiver)
    located = receiver.client.locate(prompt, group=receiver.name).result()
    assert located == {sender.name: 4 * TOKENS, receiver.name: 0}


@contextlib.contextmanager
def engine(group, memories, shards_by_rank, split):
    format = Format(model_id="test", order="tokens, then heads", split=split)
    with contextlib.ExitStack() as stack:
        for rank, (memory, shards) in enumerate(zip(memories, shards_by_rank, strict=True)):
            options = {"group": group.name, "rank": rank, "format": format, "shards": shards}
            stack.enter_context(group.client.attach("engine", memory, **options))
        yield


@pytest.fixture(scope="module")
def bare_pair(private_environment):
    """Two groups of two ranks, which take their formats from engines."""
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        yield start_groups(cluster, client, 2, stages=PORT, heads=PORT)


def test_engines_state_their_shards_and_may_split_by_layers_or_by_heads(bare_pair, engine_array):
    (staged, sharded), shard = bare_pair, {"rows": TOKENS, "head_bytes": 32}
    kv = np.random.default_rng(0).integers(256, size=(6, 5, TOKENS, 4, 32), dtype=np.uint8)
    # These have the shape [layers][blocks][tokens][heads][bytes].
    stages = [engine_array((layers, *kv.shape[1:])) for layers in (4, 2)]
    halves = [engine_array((6, 5, TOKENS, 2, 32)) for _ in range(2)]
    stages[0][:], stages[1][:] = kv[:4], kv[4:]
    by_layers = [[Shard(layers=n, heads=range(4), **shard)] for n in (range(4), range(4, 6))]
    by_heads = [[Shard(layers=range(6), heads=n, **shard)] for n in (range(2), range(2, 4))]
    with (
        engine(staged, [list(each) for each in stages], by_layers, "pipeline 2"),
        engine(sharded, [list(each) for each in halves], by_heads, "tensor 2"),
    ):
        staged.send("engine", [0, 3], sharded, "engine", [4, 1]).result()
        sharded.send("engine", [4], staged, "engine", [2]).result()
    both = np.concatenate([np.asarray(half) for half in halves], axis=3)
    assert np.array_equal(both[:, [4, 1]], kv[:, [0, 3]])
    assert not both[:, [0, 2, 3]].any()
    assert np.array_equal(np.concatenate([np.asarray(each)[:, 2] for each in stages]), kv[:, 0])


def test_shards_that_do_not_describe_the_block_are_refused(bare_pair, engine_array):
    group, memory = bare_pair[0], engine_array((2, 100))
    half = Shard(layers=range(5), head_bytes=10)
    for shards, error, words in [
        ([half], kvferry.InvalidLayout, "add up to 50 bytes, and a block has 100"),
        ([half, half], kvferry.InvalidLayout, "hold layer 0"),
        ([Shard(layers=range(2000), head_bytes=1)], kvferry.LimitExceeded, "layers_per_block"),
        ([range(5)], kvferry.InvalidRequest, "a list of Shard"),
    ]:
        with pytest.raises(error, match=words):
            group.client.attach("bad", memory, group=group.name, shards=shards)
    for fields in ({"layers": 4}, {"layers": range(0)}, {"heads": range(0, 4, 2)}, {"rows": 0}):
        with pytest.raises(kvferry.InvalidRequest, match="a shard's"):
            Shard(**{"layers": range(1), "head_bytes": 1} | fields)


def test_an_engine_that_states_no_shards_stops_its_group_from_being_split_anew(
    tmp_path, engine_array
):
    with LocalCluster() as cluster, Client(cluster.address) as client:
        one, two = (TWO_HEADS.start(cluster, client, tmp_path, ranks) for ranks in (1, 2))
        one.fill("host", [0])
        one.send("host", [0], two, "host", [0]).result()
        memory = engine_array((2, one.state().workers[0].block_bytes))
        client.attach("engine", memory, group=one.name).close()
        error = one.send("host", [0], two, "host", [0]).exception()
    assert (error.reason, error.metadata["field"]) == ("FORMAT_MISMATCH", "split")
    assert "group tensor-1 has not stated which layers and heads" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("direction", [1, -1], ids=["two to four", "four to two"])
def test_killing_any_sender_or_receiver_midway_gives_an_error_and_empty_targets(
    direction, tmp_path
):
    model, ids = Model(8, layers=16, head_size=128), range(16)
    kv = model.random_kv(len(ids))
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        sender, receiver = [model.start(cluster, client, tmp_path, n) for n in (2, 4)][::direction]
        for victim in cluster.workers:
            client.write(sender.blocks("device", ids), model.cut(kv, len(sender.workers)))
            receiver.fill("disk", ids)
            # The ranks that depend neither on the victim nor on its slices finish meanwhile.
            others = [worker for worker in receiver.workers if worker is not victim]
            route = {"route": "peer_to_disk", "outcome": "ok"}
            before = [metric(each, "kvferry_worker_transfers_total", **route) for each in others]
            with frozen(victim):
                future = sender.send("device", ids, receiver, "disk", ids)
                wait_until(
                    lambda: (
                        [metric(each, "kvferry_worker_transfers_total", **route) for each in others]  # noqa: B023
                        != before  # noqa: B023
                    )
                )
                assert not future.done()
                restart(victim)
            assert future.exception().reason == "WORKER_LOST"
            for group in (sender, receiver):
                group.assert_drained()
            assert receiver.state().pools["disk"].used == 0
