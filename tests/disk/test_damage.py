"""Damage to a disk gives an error or a miss, and affects only the damaged blocks."""

import os
import resource

import pytest

import kvferry
from tests.support import (
    BLOCK_BYTES,
    HEADER_BYTES,
    RECORD_BYTES,
    Group,
    disk,
    metric,
    restart,
    wait_until,
)

SIZES = {"data": BLOCK_BYTES, "index": RECORD_BYTES}


def first_offset(size):
    """Return where the first slot or record of this size lies in its file."""
    return max(HEADER_BYTES, size)


def flip(file, at):
    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def flip_in_block_1(file, size):
    flip(file, first_offset(size) + size)
    return {1}


def flip_at_end_of_block_1(file, size):
    flip(file, first_offset(size) + 2 * size - 1)
    return {1}


def flip_in_header(file, size):
    flip(file, 8)
    return set()


def swap_blocks_1_and_2(file, size):
    both = os.pread(file.fileno(), 2 * size, first_offset(size) + size)
    os.pwrite(file.fileno(), both[size:] + both[:size], first_offset(size) + size)
    return {1, 2}


def truncate_in_block_2(file, size):
    file.truncate(first_offset(size) + 2 * size + size // 2)
    return {2, 3}


DAMAGES = [
    flip_in_block_1,
    flip_at_end_of_block_1,
    flip_in_header,
    swap_blocks_1_and_2,
    truncate_in_block_2,
]


def unreadable(group, data):
    """Return which of the first four blocks cannot be read, and check the others' bytes."""
    failed = set()
    for block in range(4):
        try:
            found = group.read("disk", [block])
        except (kvferry.ChecksumMismatch, kvferry.BlockEmpty):
            failed.add(block)
        else:
            assert found == [rank[block * BLOCK_BYTES :][:BLOCK_BYTES] for rank in data]
    return failed


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SIZES)
def test_damage_found_by_a_new_leader_and_worker_loses_only_those_blocks(fragile, tmp_path, suffix):
    cluster, group = fragile
    workers = cluster.add_group(group="one", block_bytes=BLOCK_BYTES, **disk(tmp_path))
    group = Group(group.client, workers, "one")
    for damage in DAMAGES:
        data = group.fill("disk", range(4))
        group.workers[0].kill()
        with (tmp_path / f"one.0.{suffix}").open("r+b") as file:
            damaged = damage(file, SIZES[suffix])
        restart(cluster.leader)
        restart(group.workers[0])
        group.client.wait_ready("one")
        assert unreadable(group, data) == damaged, damage.__name__


def test_blocks_swapped_together_with_their_records_are_not_served(disk_group, tmp_path):
    group = disk_group()
    data = group.fill("disk", range(4))
    for suffix, size in SIZES.items():
        with (tmp_path / f"{group.name}.0.{suffix}").open("r+b") as file:
            swap_blocks_1_and_2(file, size)
    restart(group.workers[0])
    assert unreadable(group, data) == {1, 2}


def test_damage_under_a_running_worker_loses_only_those_blocks(disk_group, tmp_path):
    group = disk_group()
    for damage in DAMAGES:
        data = group.fill("disk", range(4))
        with (tmp_path / f"{group.name}.0.data").open("r+b") as file:
            damaged = damage(file, BLOCK_BYTES)
        assert unreadable(group, data) == damaged, damage.__name__


def test_a_damaged_block_is_named_counted_and_empty_for_good_on_all_ranks(disk_group, tmp_path):
    group = disk_group(2)
    caches = [kvferry.shared_array((4, BLOCK_BYTES)) for _ in range(2)]
    for rank, cache in enumerate(caches):
        group.client.attach("engine", cache, group=group.name, rank=rank)
    group.fill("disk", [0, 1])
    with (tmp_path / f"{group.name}.1.data").open("r+b") as file:
        flip_in_block_1(file, BLOCK_BYTES)
        error = group.copy("disk", [0, 1], "engine", [0, 1]).exception()
        flip_in_block_1(file, BLOCK_BYTES)
    assert (error.reason, error.settled) == ("CHECKSUM_MISMATCH", True)
    assert error.metadata == {"pool": "disk", "id": "1", "rank": "1"}
    assert not caches[1][1].any()
    assert group.copy("disk", [1], "host", [0]).exception().result is None  # refused at once
    lost = [metric(w, "kvferry_worker_disk_blocks_lost_total") for w in group.workers]
    assert lost == [0, 1]
    for index in tmp_path.glob("*.index"):
        wait_until(lambda i=index: not any(i.read_bytes()[HEADER_BYTES + RECORD_BYTES :][:8]))


def test_a_block_that_cannot_be_read_is_lost(bad_disk, disk_group):
    group = disk_group()
    data = group.fill("disk", range(4))
    with bad_disk.having("unreadable"), pytest.raises(kvferry.IoError, match="Input/output"):
        group.read("disk", [2])
    assert unreadable(group, data) == {2}


def test_a_bad_sector_of_the_index_loses_only_its_own_blocks(bad_disk, new_group, tmp_path):
    per_page = 4096 // RECORD_BYTES
    group = new_group(block_bytes=4096, **disk(tmp_path, 2 * per_page, 4096))
    group.fill("disk", [0])
    data = group.fill("disk", [per_page])
    for page in (1, 3):  # These are a page of the header, and the first page of records.
        bad_disk.give("bad-page", page)
        restart(group.workers[0])
        assert group.read("disk", [per_page]) == data
    with pytest.raises(kvferry.IoError):
        group.fill("disk", [1])
    assert group.fill("disk", [per_page + 1]) == group.read("disk", [per_page + 1])


@pytest.mark.parametrize("fault", ["full", "size limit"])
def test_a_write_that_falls_short_fails_and_all_else_goes_on(bad_disk, disk_group, fault):
    group = disk_group()
    data = group.fill("disk", range(4))
    if fault == "full":
        bad_disk.give("full")
    else:
        limit = first_offset(BLOCK_BYTES) + 3 * BLOCK_BYTES + 8192
        resource.prlimit(group.workers[0].pid, resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(kvferry.IoError, match=r"No space left|File too large"):
        group.fill("disk", [3])
    assert group.fill("host", [0]) == group.read("host", [0])
    assert unreadable(group, data) == {3}
    group.assert_drained()


@pytest.mark.parametrize(
    ("lacks", "block_bytes", "mode"),
    [
        ("no-direct", 8192, "buffered, "),
        ("no-fallocate", 8192, ", sparse"),
        ("nothing", 5001, ", "),
        ("nothing", 3_000_001, ", "),
    ],
)
@pytest.mark.slow
def test_it_works_whatever_the_file_system_lacks(
    bad_disk, new_group, tmp_path, lacks, block_bytes, mode
):
    bad_disk.give(lacks)
    group = new_group(block_bytes=block_bytes, host_size="20m", disk_size="24m", disk_dir=tmp_path)
    data = group.fill("host", [0, 1, 2])
    group.copy("host", [0, 1, 2], "disk", [5, 0, 4]).result()
    restart(group.workers[0])
    group.copy("disk", [5, 0, 4], "host", [3, 2, 1]).result()
    assert group.read("host", [3, 2, 1]) == group.read("disk", [5, 0, 4]) == data
    assert group.fill("disk", range(6)) == group.read("disk", range(6))
    assert mode in group.state().workers[0].disk_mode
