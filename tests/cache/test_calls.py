"""The cache's calls, through a real leader and workers."""

import asyncio
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvferry
from kvferry import (
    PLACEHOLDER,
    AsyncClient,
    Client,
    FullAttention,
    Media,
    RecurrentState,
    SlidingWindow,
)
from kvferry.protocol.status import from_status
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from tests.cache.engine import Engine
from tests.support import BLOCKS, Group, frozen, metric, wait_until


def prompt_of(engine, tokens, first=0, **options):
    return engine.cache.prompt(range(first, first + tokens), **options)


def test_what_was_stored_is_hit_as_far_as_prompts_agree(engine):
    engine = engine()
    prompt = prompt_of(engine, 18)
    assert engine.reuse(prompt) == 0
    stored = engine.store(prompt)
    assert (stored.stored, stored.skipped, stored.transfer.bytes) == (4, 0, 2 * 4 * 4096)
    assert (engine.reuse(prompt), engine.reuse(prompt, max_tokens=15)) == (16, 12)
    other = engine.cache.prompt([*range(9), *range(100, 111)])
    assert engine.reuse(other) == 8
    assert (engine.store(other).stored, engine.store(other).skipped) == (3, 5)


@pytest.mark.parametrize("tokens", [0, 1, 3, 4, 5])
def test_short_prompts_end_and_leave_nothing_held(engine, tokens):
    engine = engine()
    prompt = prompt_of(engine, tokens)
    assert engine.store(prompt).stored == tokens // 4
    assert engine.reuse(prompt) == tokens // 4 * 4


def test_layer_groups_load_only_what_they_need(engine):
    engine = engine(24, layer_groups=[FullAttention(), SlidingWindow(9), RecurrentState()])
    prompt = prompt_of(engine, 24)
    full, window, state = engine.compute(prompt)
    state = [block if position in (1, 3) else PLACEHOLDER for position, block in enumerate(state)]
    assert engine.cache.store(prompt, [full, window, state]).result().stored == 14
    with engine.cache.lookup(prompt).result() as lease:
        assert lease.needed == (range(4), range(2, 4), range(3, 4))
        engine.load(prompt, lease)
        with pytest.raises(kvferry.InvalidRequest, match="give a placeholder"):
            lease.load([full, window, state]).result()


def test_single_blocks_are_found_behind_a_hole_and_neither_that_nor_a_repeat_is_counted(engine):
    engine = engine()
    prompt = prompt_of(engine, 12)
    engine.store(prompt)
    keys, before = [bytes(16), *prompt.keys[:0:-1]], engine.group.state().cache
    assert engine.cache.contains(keys).result() == [False, True, True]
    with engine.cache.lookup(prompt, repeat=True).result() as lease:
        assert lease.blocks == 3
    after = engine.group.state().cache
    assert (after.asked_blocks, after.hit_blocks) == (before.asked_blocks, before.hit_blocks)


def test_any_part_of_a_lease_may_be_loaded(engine):
    engine = engine()
    engine.store(prompt := prompt_of(engine, 24))
    with engine.cache.lookup(prompt).result() as lease:
        (table,) = engine.tables_for(lease)
        assert lease.load(table, first_block=2, end_block=5).result().good_tokens == 20
    engine.check(prompt, 24, [[PLACEHOLDER] * 2 + table[2:5]])


def test_tenants_adapters_and_media_never_collide(engine):
    engine = engine()
    others = [
        {},
        {"salt": "X"},
        {"adapter": "X"},
        {"salt": "ab", "adapter": "c"},
        {"salt": "a", "adapter": "bc"},
        {"media": [Media(1, 2, "cat")]},
        {"media": [Media(1, 2, "dog")]},
    ]
    for options in others:
        prompt = prompt_of(engine, 8, **options)
        assert engine.reuse(prompt) == 0
        engine.store(prompt)


def test_another_process_gets_a_full_hit(cluster, engine):
    engine = engine()
    engine.store(prompt_of(engine, 16, salt="tenant"))
    program = f"""if True:
        import kvferry
        with kvferry.Client({cluster.address!r}) as client:
            cache = client.open_cache("caching").result()
            prompt = cache.prompt(range(16), salt="tenant")
            print(cache.lookup(prompt, lease_timeout=0.2).result().tokens)
    """
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"16\n"


def test_a_block_is_a_hit_only_when_every_rank_has_it(engine):
    engine = engine()
    tables = engine.compute(prompt := prompt_of(engine, 8))
    with frozen(engine.group.workers[1]):
        first = engine.cache.store(prompt, tables)
        assert engine.cache.store(prompt, tables).result().skipped == 2
        assert engine.cache.lookup(prompt).result().tokens == 0
    assert (first.result().stored, engine.reuse(prompt)) == (2, 8)


@pytest.mark.parametrize("release_first", [True, False])
@pytest.mark.parametrize("abort", [True, False])
def test_a_request_that_ends_before_its_store_leaks_nothing(engine, release_first, abort):
    engine = engine(4)
    engine.store(prompt_of(engine, 4))
    tables = engine.compute(prompt := prompt_of(engine, 12))
    lease = engine.cache.lookup(prompt).result()
    with frozen(engine.group.workers[1]):
        store = engine.cache.store(prompt, tables)
        if abort:
            store.cancel()
        if release_first:
            lease.release().result()
    error = store.exception()
    lease.release().result()
    assert engine.reuse(prompt) == (4 if error else 12)
    assert engine.store(prompt_of(engine, 16, first=100)).stored == 4


def test_a_promised_hit_survives_a_flood_and_a_second_release_unpins_nobody(engine):
    engine = engine(4)
    engine.store(prompt := prompt_of(engine, 12))
    ours, theirs = (engine.cache.lookup(prompt).result() for _ in range(2))
    for _ in range(2):
        theirs.release().result()
    for first in range(100, 105):
        flood = engine.store(prompt_of(engine, 8, first))
        assert (flood.stored, flood.declined) == (1, 1)
    engine.load(prompt, ours)
    ours.release()
    with pytest.raises(kvferry.LeaseEnded):
        engine.load(prompt, ours)


def test_a_lease_that_is_never_used_runs_out(engine):
    engine = engine(2)
    engine.store(prompt := prompt_of(engine, 8))
    leases = [engine.cache.lookup(prompt, lease_timeout=0.1).result() for _ in range(2)]
    engine.group.assert_drained()
    with pytest.raises(kvferry.LeaseEnded):
        engine.load(prompt, leases[0])
    assert engine.store(prompt_of(engine, 8, first=100)).stored == 2


def test_a_load_keeps_its_blocks_though_its_lease_is_released(engine):
    engine = engine(2)
    engine.store(prompt := prompt_of(engine, 8))
    flood_tables = engine.compute(flood := prompt_of(engine, 8, first=100))
    with frozen(engine.group.workers[1]):
        with engine.cache.lookup(prompt).result() as lease:
            load = lease.load(tables := engine.tables_for(lease))
        assert engine.cache.store(flood, flood_tables).result().declined == 2
    load.result()
    engine.check(prompt, 8, tables)


@pytest.mark.slow
def test_answers_do_not_mix_between_many_clients_in_a_cache_a_fifth_of_their_needs(cluster, engine):
    first = engine(8, 8)
    options = {
        "policy": "lru",
        "reserved_host_blocks": BLOCKS - 8,
        "reserved_disk_blocks": BLOCKS - 8,
    }

    def serve(index):
        with Client(cluster.address) as client:
            ours = Engine(Group(client, [], "caching"), [2 * index, 2 * index + 1], **options)
            hits, rng = 0, random.Random(index)
            for _ in range(8):
                hits += ours.reuse(prompt := prompt_of(first, 8, first=rng.randrange(20)))
                ours.store(prompt)
            return hits

    with ThreadPoolExecutor(32) as threads:
        assert sum(threads.map(serve, range(32))) > 0


def test_a_refused_store_evicts_nothing(engine):
    engine = engine(2)
    engine.store(prompt := prompt_of(engine, 8))
    with pytest.raises(kvferry.BlockOutOfRange):
        engine.cache.store(prompt_of(engine, 8, first=100), [0, BLOCKS]).result()
    assert engine.reuse(prompt) == 8


def test_only_reserved_blocks_may_be_written_by_id(engine):
    group = engine(16).group
    assert group.fill("host", [BLOCKS - 17]) == group.read("host", [BLOCKS - 17])
    with pytest.raises(kvferry.BlockInCache):
        group.fill("host", [0, BLOCKS - 16])


def test_blocks_that_a_reset_gives_back_are_empty(engine):
    first = engine(16)
    first.store(prompt_of(first, 4))
    with pytest.raises(kvferry.BlockEmpty):
        engine(8).group.read("host", [BLOCKS - 16])


def test_a_cache_cannot_be_opened_in_two_ways(engine):
    first = engine()
    with pytest.raises(
        kvferry.FormatMismatch, match="layer_groups: expected 'full', got 'sliding_window 8'"
    ):
        first.group.open_cache(layer_groups=[SlidingWindow(8)])
    second = engine(layer_groups=[SlidingWindow(8)])
    second.store(prompt := prompt_of(second, 4))
    for stale in (first.cache.lookup(prompt), first.cache.reset()):
        with pytest.raises(kvferry.FormatMismatch):
            stale.result()
    with second.cache.lookup(prompt).result() as lease:
        assert lease.tokens == len(prompt)


def test_what_a_second_opener_leaves_out_stays_as_it_is(engine):
    first = engine(16, 8, spare_disk=True)
    joined = first.group.client.open_cache(first.group.name).result()
    assert (joined.block_tokens, joined._spec) == (4, first.cache._spec)
    assert [tier.capacity for tier in first.group.state().cache.tiers.values()] == [16, 8]
    afresh = first.group.open_cache(reset=True)
    assert (afresh._spec.reserved_host_blocks, afresh._spec.spare_disk) == (0, False)


def test_long_digests_that_start_alike_are_different_keys(engine):
    cache = (engine := engine()).cache
    engine.group.fill("device", [0])
    cache.store([bytes(16) + b"one"], [0]).result()
    for ending, blocks in ((b"one", 1), (b"two", 0), (b"", 0)):
        with cache.lookup([bytes(16) + ending]).result() as lease:
            assert lease.blocks == blocks


def test_a_group_needs_a_pool_and_a_block_size_for_a_cache(engine, group):
    with pytest.raises(kvferry.UnknownPool, match="no host or disk blocks"):
        engine(0)
    with pytest.raises(kvferry.InvalidRequest, match="give block_tokens"):
        group.client.open_cache().result()
    assert group.state().cache is None


def test_counters_move_by_exactly_what_was_done(cluster, engine):
    engine = engine(4)

    def counts():
        names = "asked", "hit", "stored", "skipped", "declined", "evicted"
        return [
            metric(cluster.leader, f"kvferry_cache_{n}_blocks_total", group="caching")
            for n in names
        ]

    before = counts()
    engine.store(prompt_of(engine, 8))
    engine.reuse(prompt_of(engine, 20))
    engine.store(prompt_of(engine, 20))
    engine.store(prompt_of(engine, 4, first=100))
    engine.cache.reset().result()
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [5, 2, 5, 2, 1, 1]


def test_the_asyncio_client_awaits_the_same_calls(cluster, engine):
    engine = engine()
    tables = engine.compute(prompt := prompt_of(engine, 8))

    async def use():
        async with AsyncClient(cluster.address) as client:
            sizes = {"reserved_host_blocks": BLOCKS - 16, "reserved_disk_blocks": BLOCKS}
            cache = await client.open_cache("caching", block_tokens=4, **sizes)
            digests = [key + b"and more" for key in prompt.keys]
            await cache.store(digests, tables)
            with await cache.lookup(digests) as lease:
                return (await lease.load([60, 61])).good_tokens

    assert asyncio.run(use()) == 8
    engine.check(prompt, 8, [[60, 61]])


KEY, ONE = bytes(range(16)), pb.BlockTable(positions=[0], ids=[0])


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"lookup": pb.Lookup(keys=b"short")},
        {"lookup": pb.Lookup(keys=KEY * 2)},
        {"lookup": pb.Lookup(keys=KEY, root=b"short")},
        {"lookup": pb.Lookup(keys=KEY, lease_s=-1)},
        {"lookup": pb.Lookup(keys=KEY, tails=[pb.Tail(position=2, tokens=1)])},
        {"lookup": pb.Lookup(keys=KEY, retention=[pb.Retention(priority=101)])},
        {"store": pb.Store(keys=KEY, pool="device")},
        {"store": pb.Store(keys=KEY, pool="device", tables=[ONE], first_block=1)},
        {"store": pb.Store(keys=KEY, pool="device", tables=[pb.BlockTable(ids=[0])])},
        {"store": pb.Store(keys=KEY, pool="device", tables=[ONE], tail_tokens=4)},
        {"store": pb.Store(pool="device", tables=[pb.BlockTable()], tail_tokens=1)},
        {"reset": pb.Reset(), "spec": pb.CacheSpec(block_tokens=4, layer_groups=[{}])},
    ],
)
def test_a_malformed_call_is_refused_and_changes_nothing(cluster, engine, call):
    engine = engine()
    engine.store(prompt := prompt_of(engine, 4))
    with grpc.insecure_channel(cluster.address) as channel:
        stub = TransferServiceStub(channel)
        with pytest.raises(grpc.RpcError) as raised:
            stub.Cache(pb.CacheRequest(group="caching", **call))
        lookup = pb.Lookup(keys=prompt.keys[0], refresh_only=True)
        assert stub.Cache(pb.CacheRequest(group="caching", lookup=lookup)).cache.blocks == 1
    assert from_status(raised.value).reason == "INVALID_REQUEST"
    wait_until(lambda: engine.tier("host").used == 1)
