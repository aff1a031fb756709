"""What a leader keeps for its successor: each group's ports and tokens."""

import asyncio

import pytest

from kvferry.daemon.settings import StartupError
from kvferry_leader.monitoring.events import token_saver
from kvferry_leader.monitoring.events.folder import Folder
from kvferry_leader.monitoring.events.ports import Ports
from kvferry_leader.monitoring.events.token_file import decode_frame, encode_frame
from kvferry_leader.monitoring.events.token_saver import TokenSaver
from tests.events.followed import Followed, prompt


def assign(ports, *groups, in_use=()):
    for group in groups:
        ports.by_group[group] = ports.choose(group, in_use)
    return {group: pair.events for group, pair in ports.by_group.items()}


def test_listed_groups_take_the_first_ports_and_others_keep_theirs():
    first = Ports(5557, ["a"], b"")
    assert assign(first, "c", "b", "a") == {"a": 5557, "c": 5559, "b": 5561}
    assert assign(Ports(5557, ["a"], first.encode()), "b", "c") == assign(first)
    assert assign(Ports(5557, ["a", "d"], first.encode()), "c", "b") == {
        "a": 5557,
        "d": 5559,
        "b": 5561,
        "c": 5563,
    }
    for saved in (first.encode()[:-1], Ports(6000, ["a"], b"").encode()):
        assert assign(Ports(5557, [], saved), "b") == {"b": 5557}


def test_ports_are_reused_only_when_all_are_taken_and_never_while_in_use():
    ports = Ports(65_532, [], b"")
    assert assign(ports, "a", "b") == {"a": 65_532, "b": 65_534}
    assert ports.choose("c", {"a", "b"}) is None
    assert assign(ports, "c", in_use={"a"}) == {"a": 65_532, "c": 65_534}
    with pytest.raises(StartupError, match="lower port"):
        Ports(65_534, ["a", "b"], b"")


def test_a_frame_that_is_cut_short_or_damaged_anywhere_is_not_read():
    cache = Followed()
    cache.put(prompt(0, 2, salt="tenant"))
    frame = encode_frame(page := cache.feed.take_unsaved())
    decoded, length = decode_frame(memoryview(frame + b"next"))
    assert (length, decoded.namespaces) == (len(frame), page.namespaces)
    assert all((ours == theirs).all() for ours, theirs in zip(decoded[1:], page[1:], strict=True))
    for at in range(len(frame)):
        damaged = frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]
        assert decode_frame(memoryview(frame[:at])) is None
        assert decode_frame(memoryview(damaged + b"next" * 100)) is None
    assert decode_frame(memoryview(bytes(100))) is None


def saved_blocks(path):
    data, blocks = memoryview(path.read_bytes()), 0
    while frame := decode_frame(data):
        data, blocks = data[frame[1] :], blocks + len(frame[0].keys)
    return blocks


def with_saver(folder, cache, steps):
    """Run a saver. `steps` is a generator function, which yields conditions to wait for."""

    async def main():
        saver = TokenSaver(Folder(folder, False), "g", cache.feed, asyncio.Lock())
        saving = asyncio.create_task(saver.run())
        async with asyncio.timeout(30):
            for condition in steps(lambda: not saver.unsaved_blocks):
                while not condition():
                    assert not saving.done()
                    cache.publish()
                    saver.wake()
                    await asyncio.sleep(0.001)
        saving.cancel()

    asyncio.run(main())


def test_the_file_stays_in_proportion_to_the_cache_and_a_reset_empties_it(tmp_path, monkeypatch):
    monkeypatch.setattr(token_saver, "_MIN_GROWTH_BYTES", 0)
    cache, path = Followed(host=8), tmp_path / "g.tokens"

    def steps(is_saved):
        for start in range(30):
            cache.put(prompt(start, 8))
            yield is_saved
            assert 8 <= saved_blocks(path) <= 3 * 8
        cache.reset()
        yield lambda: not path.stat().st_size

    with_saver(tmp_path, cache, steps)


def test_a_failed_write_is_logged_and_the_file_is_written_afresh(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(token_saver, "_RETRY_S", 0.01)
    cache, path = Followed(), tmp_path / "g.tokens"

    def steps(is_saved):
        cache.put(prompt(0, 2))
        yield is_saved
        path.unlink()
        path.mkdir()
        cache.put(prompt(100, 3))
        yield lambda: "cannot write the tokens of group g" in caplog.text
        assert not is_saved()
        path.rmdir()
        yield is_saved
        assert saved_blocks(path) == 5

    with_saver(tmp_path, cache, steps)
