"""Transfers, reads and writes from end to end, with a real leader and real workers."""

import asyncio
import concurrent.futures
import itertools
import queue
import random

import numpy as np
import pytest

import kvferry
from kvferry import AsyncClient, Blocks, Client
from tests.support import BLOCK_BYTES, BLOCKS, POOLS, Group, frozen, metric


@pytest.mark.parametrize("source", ["device", "host", "disk"])
@pytest.mark.parametrize("target", ["device", "host", "disk"])
def test_bytes_arrive_between_any_two_pools(group, source, target):
    data = group.fill(source, [5, 1, 9])
    result = group.copy(source, [5, 1, 9], target, [20, 40, 30]).result()
    assert group.read(target, [20, 40, 30]) == data
    assert [(r.rank, r.ok, r.bytes) for r in result.ranks] == [
        (rank, True, 3 * BLOCK_BYTES) for rank in range(2)
    ]
    assert all(0 < rank.seconds <= result.seconds for rank in result.ranks)


def test_ranks_may_differ_in_block_size_and_copy_path(cluster, client):
    common = {"group": "stages", "ranks": 2, "device_size": "20m", "host_size": "20m"}
    workers = [
        cluster.add_worker(rank=0, block_bytes=1001, segments=7, **common),
        cluster.add_worker(rank=1, block_bytes=5_000_001, segments=3, copy_path="numpy", **common),
    ]
    group = Group(client, [worker.wait_ready() for worker in workers], "stages")
    data = group.fill("device", [3, 0])
    group.copy("device", [3, 0], "host", [1, 2]).result()
    assert group.read("host", [1, 2]) == data
    assert group.state().pools["host"].capacity == 4


def test_groups_on_one_leader_keep_their_own_blocks(group, new_group):
    other = new_group()
    ours, theirs = group.fill("host", [0]), other.fill("host", [0])
    assert (group.read("host", [0]), other.read("host", [0])) == (ours, theirs)


def test_what_only_the_leader_can_see_comes_through_the_future(new_group):
    group = new_group()
    with pytest.raises(kvferry.BlockEmpty, match="block 3 of pool host"):
        group.copy("host", [3], "device", [0]).result()
    with pytest.raises(kvferry.BlockEmpty):
        group.read("host", [3])
    with pytest.raises(kvferry.BlockOutOfRange):
        group.copy("host", [3], "device", [BLOCKS]).result()
    with pytest.raises(kvferry.UnknownPool, match="it has: device, host"):
        group.copy("disk", [0], "device", [0]).result()
    with pytest.raises(kvferry.UnknownGroup):
        group.client.wait_ready("absent", timeout=0.1)


@pytest.mark.parametrize("sizes", [[BLOCK_BYTES], [BLOCK_BYTES, BLOCK_BYTES - 1], [0, 0], []])
def test_a_write_of_the_wrong_size_is_refused_and_loses_nothing(group, sizes):
    data = group.fill("host", [0])
    with pytest.raises(kvferry.SizeMismatch):
        group.client.write(Blocks("host", [0]), [bytes(size) for size in sizes])
    assert group.read("host", [0]) == data


def test_a_write_takes_arrays_of_any_type_and_order(group):
    array = np.arange(BLOCK_BYTES // 2, dtype=np.uint32).reshape(4, -1)
    group.client.write(Blocks("host", [0]), [array[:2], array[:, ::2]])
    assert group.read("host", [0]) == [array[:2].tobytes(), array[:, ::2].tobytes()]


@pytest.mark.parametrize("seed", range(8))
def test_any_interleaving_equals_running_them_one_by_one(group, seed):
    rng, pools, ids = random.Random(seed), ["device", "host", "disk"], range(12)
    model = {}
    for pool in pools:
        ranks = [np.frombuffer(data, np.uint8).reshape(12, -1) for data in group.fill(pool, ids)]
        model |= {(pool, block): [rank[block].tobytes() for rank in ranks] for block in ids}

    steps = []
    for _ in range(300):
        source, target = rng.choice(pools), rng.choice(pools)
        targets = rng.sample(ids, rng.randint(1, 5))
        free = [block for block in ids if source != target or block not in targets]
        sources = rng.choices(free, k=len(targets))
        future = group.copy(source, sources, target, targets, priority=rng.randint(-3, 3))
        steps.append(([(source, i) for i in sources], [(target, i) for i in targets], future))
        if seed % 2 and rng.random() < 0.02:
            rng.choice(steps[-20:])[2].cancel()

    for sources, targets, future in steps:
        error, inputs = future.exception(), [model[block] for block in sources]
        if None in inputs:
            assert error.reason in {"DEPENDENCY_FAILED", "BLOCK_EMPTY", "CANCELLED"}
        else:
            assert error is None or (seed % 2 and future.cancelled())
        if not isinstance(error, kvferry.BlockEmpty):  # A refused transfer changes nothing.
            model |= zip(targets, [None] * len(targets) if error else inputs, strict=True)
    for (pool, block), expected in model.items():
        if expected is None:
            with pytest.raises(kvferry.BlockEmpty):
                group.read(pool, [block])
        else:
            assert group.read(pool, [block]) == expected


def test_a_read_comes_after_the_transfers_submitted_before_it(group):
    data = group.fill("device", [0])
    group.fill("host", [0, 1])
    for _ in range(1000):
        group.copy("host", [1], "host", [0])
    group.copy("device", [0], "host", [0])
    assert group.read("host", [0]) == data


def test_answers_do_not_mix_between_many_clients(cluster, group):
    def work(index):
        with Client(cluster.address) as client:
            own = Group(client, group.workers)
            for _ in range(5):
                data = own.fill("device", [index])
                own.copy("device", [index], "host", [index])
                own.copy("host", [index], "disk", [index])
                own.copy("disk", [index], "device", [32 + index])
                assert own.read("device", [32 + index]) == data

    with concurrent.futures.ThreadPoolExecutor(32) as threads:
        list(threads.map(work, range(32)))


def test_a_million_ids_go_in_one_transfer(new_group):
    count = 1_000_000
    group = new_group(2, block_bytes=8, segments=2, device_size=8 * count, host_size=8 * count)
    data, order = np.arange(count, dtype=np.uint64), np.random.default_rng(0).permutation(count)
    group.client.write(group.blocks("device", range(count)), [data, ~data])
    group.copy("device", order, "host", range(count))
    assert group.read("host", range(count)) == [data[order].tobytes(), (~data)[order].tobytes()]


def test_ten_thousand_transfers_can_be_in_flight(group):
    data = group.fill("device", [0])
    with frozen(group.workers[1]):
        futures = [group.copy("device", [0], "host", [n % BLOCKS]) for n in range(10_000)]
        group.wait_for(running=BLOCKS, waiting=10_000 - BLOCKS)
    assert len({future.result().transfer_id for future in futures}) == 10_000
    assert group.read("host", [BLOCKS - 1]) == data


def test_an_urgent_transfer_overtakes_a_long_one(new_group):
    group = new_group(copy_threads=1, block_bytes="4m", device_size="4m", host_size="404m")
    group.fill("device", [0])
    ended = queue.Queue()
    with frozen(group.workers[0]):
        long = group.copy("device", [0] * 100, "host", range(100))
        urgent = group.copy("device", [0], "host", [100], priority=1)
        for future in (long, urgent):
            future.add_done_callback(ended.put)
        group.wait_for(running=2)
    assert [ended.get(timeout=30), ended.get(timeout=30)] == [urgent, long]


def test_a_wait_that_times_out_leaves_the_transfer_running(group):
    group.fill("device", [0])
    with frozen(group.workers[0]):
        future = group.copy("device", [0], "host", [0])
        with pytest.raises(TimeoutError):
            future.result(timeout=0.05)
        assert not future.wait_settled(0.05)
    assert concurrent.futures.wait([future]).done == {future}
    assert (future.result().settled, future.wait_settled(1), future.cancel()) == (True, True, False)


def test_waiting_transfers_end_by_cancel_deadline_or_dependency(group):
    group.fill("device", [0])
    with frozen(group.workers[0]):
        first = group.copy("device", [0], "host", [0])
        cancelled = group.copy("host", [0], "host", [1])
        dependent = group.copy("host", [1], "host", [2])
        late = group.copy("host", [0], "host", [3], timeout=0.1)
        assert cancelled.cancel()
        errors = [future.exception() for future in (cancelled, dependent, late)]
    assert [e.reason for e in errors] == ["CANCELLED", "DEPENDENCY_FAILED", "DEADLINE_EXCEEDED"]
    assert all(error.settled and len(error.result.ranks) == 2 for error in errors)
    assert (cancelled.cancelled(), first.exception()) == (True, None)


def test_a_callback_may_raise_or_use_the_client(group, caplog):
    data, seen = group.fill("device", [0]), queue.Queue()
    with frozen(group.workers[0]):
        future = group.copy("device", [0], "host", [0])
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(lambda _: seen.put(group.copy("host", [0], "host", [1]).result()))
    assert seen.get(timeout=30).bytes == 2 * BLOCK_BYTES
    assert group.read("host", [1]) == data
    assert "ZeroDivisionError" in caplog.text


def test_a_retry_does_not_run_twice(group):
    first = group.fill("device", [0])
    retry = {"request_id": "only-once", "epoch": group.client.state().epoch}
    result = group.copy("device", [0], "host", [0], **retry).result()
    group.fill("device", [0])
    assert group.copy("device", [0], "host", [0], **retry).result() == result
    assert group.read("host", [0]) == first


def test_closing_waits_for_what_was_submitted(cluster, group):
    group.fill("device", [0])
    with Client(cluster.address) as client:
        futures = [client.transfer(Blocks("device", [0]), Blocks("host", [0])) for _ in range(50)]
    assert all(future.exception(0) is None for future in futures)
    with pytest.raises(kvferry.InvalidRequest, match="closed"):
        client.state()


def test_the_asyncio_client_mirrors_the_blocking_one(cluster, group):
    data = group.fresh_bytes(2)

    async def main():
        async with AsyncClient(cluster.address) as client:
            assert (await client.wait_ready(timeout=10)).ranks == 2
            await client.write(Blocks("device", [0, 1]), data)
            results = await asyncio.gather(
                client.transfer(Blocks("device", [0, 1]), Blocks("host", [8, 9])),
                client.transfer(Blocks("host", [8, 9]), Blocks("device", [2, 3])),
            )
            assert [result.bytes for result in results] == [4 * BLOCK_BYTES] * 2
            assert await client.read(Blocks("device", [2, 3])) == data
            with pytest.raises(kvferry.UnknownPool):
                await client.transfer(Blocks("nowhere", [0]), Blocks("host", [0]))
            with frozen(group.workers[0]):
                client.transfer(Blocks("device", [0]), Blocks("host", [0]))
                waiting = client.transfer(Blocks("host", [0]), Blocks("host", [1]))
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waiting, 0.05)
                with pytest.raises(kvferry.Cancelled):
                    await waiting

    asyncio.run(main())
    public = {name for name in vars(Client) if not name.startswith("_")}
    assert public == {name for name in vars(AsyncClient) if not name.startswith("_")}


def test_an_asyncio_write_keeps_its_place_and_can_be_cancelled(cluster, group):
    group.fill("device", [0])
    data, buffer = group.fresh_bytes(1), bytearray(BLOCK_BYTES)

    async def main():
        async def copy():
            await client.transfer(Blocks("device", [0]), Blocks("host", [0]))

        async with AsyncClient(cluster.address) as client:
            write, read = (
                client.write(Blocks("device", [0]), data),
                client.read(Blocks("host", [0])),
            )
            assert (await asyncio.gather(write, copy(), read))[-1] == data
            with frozen(cluster.leader):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(client.write(Blocks("host", [0]), [buffer] * 2), 0.05)
                buffer[0] = 1
            assert await client.read(Blocks("host", [0])) == data

    asyncio.run(main())


def test_cancelling_a_refused_future_cancels_nothing_else(cluster, group):
    group.fill("device", [0])
    with frozen(group.workers[0]):
        group.copy("device", [0], "host", [0])
        original = group.copy("host", [0], "host", [1], request_id="taken")
        with frozen(cluster.leader):
            refused = group.copy("host", [0], "host", [2], request_id="taken")
            assert refused.cancel()
        assert refused.exception().reason == "REQUEST_ID_REUSED"
    assert original.exception() is None


def test_counters_move_by_exactly_what_was_done(fragile):
    cluster, group = fragile
    group.fill("device", range(5))
    for _ in range(2):
        group.copy("device", range(5), "host", range(5), request_id="retried").result()
    group.copy("host", range(2), "device", [8, 9]).result()
    group.copy("host", [9], "device", [0]).exception()
    group.read("host", [0])

    moved = {"caller_to_device": 5, "device_to_host": 5, "host_to_device": 2, "host_to_caller": 1}
    daemons = [(cluster.leader, "kvferry", 2), (group.workers[1], "kvferry_worker", 1)]
    for (daemon, prefix, ranks), (route, blocks) in itertools.product(daemons, moved.items()):
        nbytes = metric(daemon, f"{prefix}_transferred_bytes_total", route=route)
        assert nbytes == ranks * blocks * POOLS["block_bytes"]
        assert metric(daemon, f"{prefix}_transfers_total", route=route, outcome="ok") == 1
        buckets = f"{prefix}_transfer_duration_seconds_bucket"
        assert metric(daemon, buckets, route=route, le="250.0") == 1
        assert metric(daemon, f"{prefix}_pool_used_blocks", pool="device") == 7
    assert metric(cluster.leader, "kvferry_transfers_total", outcome="block_empty") == 1
    assert metric(cluster.leader, "kvferry_group_ranks_present", group="default") == 2
