"""Which worker may use a disk pool's files, and how they are sized."""

import json
import struct
from dataclasses import asdict

import pytest
from xxhash import xxh3_64_digest, xxh3_64_intdigest

import kvferry
from kvferry import Format
from kvferry.daemon.settings import StartupError
from kvferry_engine.local_cluster import DaemonExited
from kvferry_worker.backends.disk.header import VERSION, Header
from kvferry_worker.backends.disk.volume import Volume
from tests.cache.engine import Engine
from tests.support import BLOCK_BYTES, BLOCKS, HEADER_BYTES, POOLS, disk, restart

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "torch_dtype": "bfloat16",
}
HEADER = Header("g", 0, 1, 8, Format(), [])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def refusal(capfd):
    """Return a function that restarts a worker with other settings, and returns its refusal."""

    def restart_with(worker, **changes):
        settings, worker.settings = worker.settings, worker.settings | changes
        worker.kill()
        capfd.readouterr()
        with pytest.raises(DaemonExited, match="status 2"):
            restart(worker)
        worker.settings = settings
        (line,) = [line for line in capfd.readouterr().err.splitlines() if line[0] != "{"]
        return line

    return restart_with


def test_the_files_are_as_documented(disk_group, tmp_path):
    group = disk_group(model_id="tuned")
    (data,) = group.fresh_bytes(1)
    stamp = int(group.client.write(group.blocks("disk", [3]), [data]).transfer_id, 16)
    index, slots = ((tmp_path / f"{group.name}.0.{end}").read_bytes() for end in ("index", "data"))
    header = index[:HEADER_BYTES]
    assert slots.startswith(header)
    assert (header[:12], header[-8:]) == (b"kvferry\n\1\0\0\0", xxh3_64_digest(header[:-8]))
    described = json.loads(header[12:-8])
    assert (described["block_bytes"], described["format"]["model_id"]) == (BLOCK_BYTES, "tuned")
    assert slots[(1 + 3) * BLOCK_BYTES :].startswith(data)
    checksum = xxh3_64_intdigest(data, xxh3_64_intdigest(struct.pack("<QQ48x", 3, stamp)))
    assert struct.unpack_from("<QQ", index, HEADER_BYTES + 3 * 64) == (stamp, checksum)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


@pytest.mark.slow
def test_old_bytes_never_fit_a_new_model(new_group, tmp_path, refusal):
    folder, config = tmp_path / "pool", tmp_path / "config.json"
    config.write_text(json.dumps(MODEL))
    group = new_group(model=config, model_id="base", host_size="1m", **disk(folder))
    (worker,), data = group.workers, group.fill("disk", [0])
    before = contents(folder)
    for change, field in [
        ({"dtype": "float16"}, "dtype"),
        ({"model_id": "tuned"}, "model_id"),
        ({"model_id": None}, "model_id"),
        ({"block_tokens": 32}, "block_tokens"),
        ({"ranks": 2}, "ranks"),
        ({"model": None, "block_bytes": len(data[0])}, "dtype"),
    ]:
        line = refusal(worker, **change)
        assert all(words in line for words in (f"differ in {field}", str(folder), "--disk-reset"))
        assert contents(folder) == before
    restart(worker)
    assert group.read("disk", [0]) == data

    worker.settings |= {"model_id": "tuned", "disk_reset": True}
    restart(worker)
    assert group.state().pools["disk"].used == 0
    assert not any(any(content) for content in contents(folder).values())


def test_a_newer_version_and_a_foreign_file_are_refused_and_left_alone(
    disk_group, tmp_path, refusal
):
    group = disk_group()
    group.fill("disk", [0])
    (worker,), index = group.workers, tmp_path / f"{group.name}.0.index"
    assert "differ in block_bytes" in refusal(worker, block_bytes=BLOCK_BYTES // 2)
    newer = bytearray(index.read_bytes())
    newer[8] = VERSION + 1
    newer[HEADER_BYTES - 8 : HEADER_BYTES] = xxh3_64_digest(newer[: HEADER_BYTES - 8])
    index.write_bytes(newer)
    before = contents(tmp_path)
    assert f"disk format version is {VERSION + 1}" in refusal(worker)
    assert contents(tmp_path) == before

    newer[8] = 1
    newer = newer.replace(b'"dtype"', b'"later"')
    newer[HEADER_BYTES - 8 : HEADER_BYTES] = xxh3_64_digest(newer[: HEADER_BYTES - 8])
    index.write_bytes(newer)
    assert "a field from a later version" in refusal(worker)

    index.unlink()
    index.with_suffix(".data").write_text("someone's notes")
    assert "is not a disk pool" in refusal(worker)
    assert index.with_suffix(".data").read_text() == "someone's notes"
    index.with_suffix(".data").unlink()
    index.with_suffix(".data").symlink_to("elsewhere")
    assert ".data: Too many levels of symbolic links" in refusal(worker)


def test_files_that_never_held_a_block_are_tied_to_no_format(disk_group):
    group = disk_group(model_id="mistyped")
    group.workers[0].settings["model_id"] = "right"
    restart(group.workers[0])
    assert group.state().format.model_id == "right"


def test_a_format_from_an_engine_is_kept_with_the_blocks(new_group, tmp_path):
    group = new_group(host_size="1m", **disk(tmp_path, slot_bytes=4096))
    (worker,), cache = group.workers, kvferry.shared_array((2, 1000))
    assert sum(f.stat().st_blocks * 512 for f in tmp_path.iterdir()) >= worker.settings["disk_size"]
    cache[0] = 7

    def attach(model_id):
        format = Format(model_id=model_id)
        return group.client.attach("engine", cache, group=group.name, format=format)

    with attach("base"):
        group.copy("engine", [0], "disk", [5]).result()
    restart(worker)
    for other in ("tuned", ""):
        with pytest.raises(kvferry.FormatMismatch, match=r"model_id.*--disk-reset"):
            attach(other)
    with attach("base"):
        group.copy("disk", [5], "engine", [1]).result()
    assert (cache[1] == 7).all()


def test_models_may_take_turns_under_one_name_each_with_its_own_folder(disk_group, tmp_path):
    group = disk_group(model_id="first")
    (worker,), first = group.workers, group.fill("disk", [0])
    settings = worker.settings
    worker.settings = settings | {"model_id": "second", "disk_dir": tmp_path / "second"}
    restart(worker)
    group.fill("disk", [0])
    worker.settings = settings
    restart(worker)
    assert group.read("disk", [0]) == first


@pytest.mark.slow
def test_the_size_is_reserved_and_never_exceeded(disk_group, tmp_path):
    group = disk_group(disk_size="1MB", disk_dir=tmp_path / "a folder; $(of) 'any' name")
    (worker,), ids = group.workers, range(group.state().pools["disk"].capacity)
    for _ in range(5):
        files = [path.stat() for path in worker.settings["disk_dir"].iterdir()]
        size, allocated = sum(f.st_size for f in files), sum(f.st_blocks * 512 for f in files)
        assert 1_000_000 - BLOCK_BYTES < size <= min(allocated, 1_000_000)
        data = group.fill("disk", ids)
        restart(worker)
    assert group.read("disk", ids) == data


def test_growing_keeps_the_blocks_and_shrinking_never_loses_one(disk_group, tmp_path, refusal):
    group = disk_group()
    (worker,), data = group.workers, group.fill("disk", [0, BLOCKS - 1])
    assert "would lose 1 blocks" in refusal(worker, **disk(tmp_path, BLOCKS - 1))
    for blocks in (2 * BLOCKS, BLOCKS):
        worker.settings |= disk(tmp_path, blocks)
        restart(worker)
        assert group.state().pools["disk"].capacity == blocks
        assert group.read("disk", [0, BLOCKS - 1]) == data


@pytest.mark.slow
def test_a_refused_shrink_names_the_smallest_size_that_works(disk_group, tmp_path, refusal):
    group = disk_group()
    (worker,), data = group.workers, group.fill("disk", [9])
    least = disk(tmp_path, 10)
    assert f"give {least['disk_size']} or more" in refusal(worker, **disk(tmp_path, 4))
    worker.settings |= least
    restart(worker)
    assert group.read("disk", [9]) == data


def test_a_full_cache_is_shrunk_by_dropping_the_blocks_that_are_cut_off(disk_group, tmp_path):
    group = disk_group()
    engine = Engine(group, reserved_host_blocks=BLOCKS, reserved_disk_blocks=2)
    by_id, prompt = group.fill("disk", [1]), engine.cache.prompt(range(4 * (BLOCKS - 2)))
    engine.store(prompt)
    group.workers[0].settings |= disk(tmp_path, 12)
    restart(group.workers[0])
    group.assert_drained()
    assert (engine.reuse(prompt), group.read("disk", [1])) == (4 * 10, by_id)
    assert sum(map(len, contents(tmp_path).values())) <= disk(tmp_path, 12)["disk_size"]


@pytest.mark.parametrize(
    "text",
    [
        b'{"group": "defa',
        b'{"group": "\xff"}',
        b"{}",
        b"[1]",
        b"[" * 4000,
        *(
            json.dumps(asdict(HEADER) | change).encode()
            for change in (
                {"memo": "not hexadecimal"},
                {"block_bytes": 0},
                {"block_bytes": "8"},
                {"configured": ["__class__"]},
                {"configured": None},
                {"format": 1},
                {"format": {"dtype": "\n"}},
            )
        ),
    ],
    ids=lambda text: text[-30:].decode(errors="replace"),
)
def test_an_invalid_header_counts_as_damaged(tmp_path, text):
    body = (HEADER.encode()[:12] + text).ljust(HEADER_BYTES - 8)
    nonsense = body + xxh3_64_digest(body)
    for name, data_header in (("one", HEADER.encode()), ("both", nonsense)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "g.0.index").write_bytes(nonsense)
        (tmp_path / name / "g.0.data").write_bytes(data_header)
    assert Volume(tmp_path / "one", 1 << 20, HEADER).header == HEADER
    with pytest.raises(StartupError, match=r"g\.0\.data is damaged"):
        Volume(tmp_path / "both", 1 << 20, HEADER)
    assert set(contents(tmp_path / "both").values()) == {nonsense}


@pytest.mark.slow
def test_workers_share_a_folder_but_never_a_file(cluster, disk_group, tmp_path, capfd):
    groups = [disk_group(2), disk_group()]
    data = [group.fill("disk", [0]) for group in groups]
    twin = POOLS | disk(tmp_path) | {"group": groups[1].name, "disk_reset": True}
    with pytest.raises(DaemonExited):
        cluster.add_worker(**twin).wait_ready()
    assert "is in use by another worker" in capfd.readouterr().err
    for worker in [*groups[0].workers, *groups[1].workers]:
        restart(worker)
    assert [group.read("disk", [0]) for group in groups] == data


def test_another_ranks_files_are_refused(disk_group, tmp_path, refusal):
    group = disk_group(2)
    group.fill("disk", [0])
    for end in ("index", "data"):
        (tmp_path / f"{group.name}.1.{end}").write_bytes(
            contents(tmp_path)[f"{group.name}.0.{end}"]
        )
    assert "differ in rank" in refusal(group.workers[1])
