"""Rolling upgrades that change the format of the blocks."""

import contextlib
from dataclasses import replace

import pytest

from kvferry import Client, FormatMismatch, FullAttention, SlidingWindow, shared_array
from kvferry_engine import attachment
from kvferry_engine.local_cluster import LocalCluster
from tests.engine.engines import BLOCK_BYTES, BLOCKS, FORMAT, Engine
from tests.support import PORT, Group, disk, restart, wait_until

# The leader keeps a format for this long after its last engine.
HEARTBEAT_TIMEOUT_S = 2
HOST = {"host_size": "1MiB"}
DISK_BLOCKS = 8 * BLOCKS


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(attachment, "_RETRY_DELAY_S", 0.05)


@pytest.fixture
def own_cluster():
    with LocalCluster(silence_limit=HEARTBEAT_TIMEOUT_S) as cluster:
        yield cluster


@pytest.fixture
def start(own_cluster):
    with contextlib.ExitStack() as stack:
        yield lambda *identity_and_group, **options: stack.enter_context(
            Engine(own_cluster.address, *identity_and_group, **options)
        )


def disk_settings(folder):
    return HOST | disk(folder, DISK_BLOCKS, BLOCK_BYTES)


@pytest.mark.parametrize(
    "change",
    [
        {"block_bytes": 3 * BLOCK_BYTES // 2, "shape": "3 layers", "block_tokens": 8},
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param({"block_bytes": BLOCK_BYTES // 2}, marks=pytest.mark.slow),
        pytest.param({"layers": (FullAttention(), SlidingWindow(1000))}, marks=pytest.mark.slow),
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.slow
def test_a_new_format_waits_for_the_old_engine_and_a_rollback_finds_its_blocks(
    own_cluster, start, tmp_path, caplog, change
):
    own_cluster.add_group(2, **disk_settings(tmp_path))
    old = start("same", ranks=2)
    old.store(1, 2)
    new = start("same", ranks=2, **change)
    assert new.connection.cache is None
    assert old.load(1) == BLOCKS

    old.close()
    assert new.load(1) == 0
    new.store(1)
    assert new.load(1) == BLOCKS
    (line,) = [line for line in caplog.messages if "without kvferry" in line]
    assert "an engine of another format is attached to group default (the formats differ" in line

    new.close()
    rolled_back = start("same", ranks=2)
    assert (rolled_back.load(1), rolled_back.load(2)) == (BLOCKS, BLOCKS)


@pytest.mark.slow
def test_formats_that_take_turns_lose_only_the_room_that_the_other_uses(
    own_cluster, start, tmp_path
):
    settings = disk_settings(tmp_path)
    (worker,) = own_cluster.add_group(**settings)
    prompts = range(DISK_BLOCKS // BLOCKS)

    def check_size():
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= settings["disk_size"]

    with start("old") as old:
        old.store(*prompts)
    with start("mistake", dtype="int8") as mistake:
        mistake.store(0)
        check_size()
    restart(worker)
    with start("old") as old:
        # The second pair of files also has headers and an index, which cost three blocks.
        assert sum(map(old.load, prompts)) >= DISK_BLOCKS - BLOCKS - 3
        check_size()
    with start("mistake", dtype="int8") as adopted:
        assert adopted.load(0) == BLOCKS
        for number in range(1, 2 * len(prompts)):
            adopted.store(number)
            check_size()
        assert adopted.client.state().groups["default"].cache.tiers["disk"].used == DISK_BLOCKS
    assert sorted(path.name for path in tmp_path.iterdir()) == ["default.0.data", "default.0.index"]


@pytest.mark.slow
def test_an_engine_keeps_its_group_through_fences_and_restarts(own_cluster, start, tmp_path):
    (worker,) = own_cluster.add_group(**disk_settings(tmp_path))
    old = start("old")
    old.store(1)
    new = start("new", dtype="int8")
    for generation, daemon in enumerate((worker, own_cluster.leader), 1):
        restart(daemon)
        old.connection.advance_generation()
        old.keepers[0].request_generation(generation)
        assert old.load(1) == BLOCKS
    assert new.connection.cache is None


@pytest.mark.slow
def test_a_rank_that_comes_back_with_the_old_format_gives_way(own_cluster, start, tmp_path):
    workers = own_cluster.add_group(2, **disk_settings(tmp_path / "first"))
    with start("old", ranks=2) as old:
        old.store(1)
    workers[1].settings["disk_dir"] = tmp_path / "second"
    restart(workers[1])
    new = start("new", ranks=2, dtype="int8")
    new.store(1)
    workers[1].settings["disk_dir"] = tmp_path / "first"
    restart(workers[1])
    new.connection.advance_generation()
    for keeper in new.keepers:
        keeper.request_generation(1)
    assert new.load(1) == 0
    new.store(2)
    assert new.load(2) == BLOCKS


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_groups_share_again_in_a_new_block_size(own_cluster, start, transport):
    if transport == "nixl":
        pytest.importorskip("nixl")
    for worker in [
        own_cluster.add_worker(group=name, peer_transport=transport, **HOST, **PORT)
        for name in "ab"
    ]:
        worker.wait_ready()
    for block_bytes in (BLOCK_BYTES, 3 * BLOCK_BYTES):
        with start("same", "a", block_bytes=block_bytes) as sender:
            with start("same", "b", block_bytes=block_bytes) as receiver:
                sender.store(1)
                assert receiver.load(1) == BLOCKS


def test_a_format_that_the_operator_fixed_is_refused_with_both_values(cluster, new_group, tmp_path):
    group = new_group(block_bytes=BLOCK_BYTES, **disk_settings(tmp_path))
    with Engine(cluster.address, "old", group.name) as old:
        old.store(1)
    for change, values in [
        ({"block_bytes": 4096}, "expected 8192, got 4096"),
        ({"dtype": "int8"}, "expected 'float16', got 'int8'"),
        ({"layers": (SlidingWindow(9),)}, "expected 'full', got 'sliding_window 9'"),
        ({"ranks": 2}, "it has 1 ranks, and the engine has 2"),
    ]:
        with pytest.raises(
            FormatMismatch, match=f"{values}. Give the engine another group"
        ) as error:
            Engine(cluster.address, "new", group.name, **change)
        assert "reset" not in str(error.value)
    with Engine(cluster.address, "new", group.name) as new:
        new.store(1)
        assert new.load(1) == BLOCKS


def test_plain_clients_neither_change_a_format_nor_lose_their_own_blocks(own_cluster, start):
    with Client(own_cluster.address) as client:
        group = Group(client, own_cluster.add_group(**HOST))
        client.attach("plain", shared_array((1, BLOCK_BYTES)), format=FORMAT).close()
        wait_until(lambda: list(group.state().pools) == ["host"])
        written = group.fill("host", [0])
        other = replace(FORMAT, dtype="int8")
        with pytest.raises(FormatMismatch) as raised:
            client.attach("plain", shared_array((1, BLOCK_BYTES)), format=other)
        assert raised.value.metadata == {"field": "dtype"}
        with pytest.raises(FormatMismatch, match="has blocks that are not a cache's"):
            start("new", dtype="int8")
        assert group.read("host", [0]) == written
