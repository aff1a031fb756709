"""`kvferry replay`: reading traces, and the hit rates of offline and live replays."""

import codecs
import gzip
import itertools
import json
import os
import random
from collections import OrderedDict

import numpy as np
import pytest

from kvferry.daemon.settings import StartupError
from kvferry.validation import limits
from kvferry_bench.replay import offline
from kvferry_bench.replay import trace as traces
from kvferry_bench.replay.trace import read_trace
from tests.support import POOLS, kvferry

CLEAN = '{"timestamp": 0, "hash_ids": [1, 2, 3]}\n{"timestamp": 5, "hash_ids": [1, 2, 4]}\n'


def synthetic_trace(kind, requests=1500):
    """Return the block ids of each request, for one of three patterns of reuse."""
    rng, ids = random.Random(kind), itertools.count()

    def new_ids(min_count, max_count):
        return list(itertools.islice(ids, rng.randint(min_count, max_count)))

    if kind == "popular documents":
        documents = [new_ids(4, 30) for _ in range(600)]
        chosen = rng.choices(documents, [1 / (rank + 1) for rank in range(600)], k=requests)
        return [document + new_ids(1, 3) for document in chosen]
    # Each conversation has one or more turns, and each turn extends the previous turn's prompt.
    arrivals = []
    while len(arrivals) < requests:
        prompt, arrival_time = [], len(arrivals)
        for _ in range(2 if kind == "each twice" else rng.choice([1, 1, 1, 8])):
            prompt = prompt + new_ids(2, 12)
            arrivals.append((arrival_time, prompt))
            arrival_time += rng.expovariate(1 / 150)
    return [prompt for _, prompt in sorted(arrivals)]


def hit_blocks(requests, blocks, policy):
    return sum(offline.play([np.array(ids, np.uint64) for ids in requests], blocks, policy))


def naive_lru(requests, blocks):
    """Return the hit blocks of a reference LRU cache, which evicts a prompt from its end."""
    cache, hits = OrderedDict(), 0
    for ids in requests:
        hits += len(list(itertools.takewhile(cache.__contains__, ids)))
        for block in reversed(ids):
            cache[block] = cache.pop(block, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("kind", ["popular documents", "each twice", "a few long conversations"])
def test_lru_is_exact_and_the_learned_policy_does_better(kind):
    requests = synthetic_trace(kind)
    assert hit_blocks(requests, 1000, "learned") > naive_lru(requests, 1000)
    assert hit_blocks(requests[:500], 500, "lru") == naive_lru(requests[:500], 500)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif("MOONCAKE_TRACE" not in os.environ, reason="MOONCAKE_TRACE names no file")
@pytest.mark.parametrize(
    ("blocks", "lru", "min_hit_rate"),
    [
        (1000, 12847, 0),
        (5000, 32260, 0.16),
        (10000, 61046, 0.23),
        (30000, 93978, 0),
        (50000, 102290, 0),
    ],
)
def test_mooncakes_conversations_give_the_known_figures(blocks, lru, min_hit_rate):
    def replay(policy):
        options = f"--blocks={blocks}", f"--policy={policy}", "--json"
        return json.loads(kvferry("replay", os.environ["MOONCAKE_TRACE"], *options).stdout)[0]

    assert replay("lru") == {"blocks": blocks, "hit_blocks": lru, "total_blocks": 288_500}
    assert replay("learned")["hit_blocks"] >= max(lru, min_hit_rate * 288_500)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        ("\n \n" + CLEAN.replace("\n", "\n\n\ufeff").replace("2, 4]", '"2", 4.0]')).encode(),
        CLEAN.replace("{", '{"user": "Zoë\u2026", ').rstrip().encode("cp1252"),
        CLEAN.replace("{", '{"text": "a\u2028b", ').encode(),
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        b"".join(gzip.compress(line.encode(), mtime=0) for line in CLEAN.splitlines(True)),
        b'{"requests": [{"hash_ids": [1, 2, 3]}, {"requests": [{"hash_ids": [1, 2, 4]}]}]}',
    ],
)
def test_a_trace_reads_the_same_in_any_encoding_or_packaging(tmp_path, saved):
    (tmp_path / "trace").write_bytes(saved)
    assert [ids.tolist() for ids in read_trace(tmp_path / "trace")] == [[1, 2, 3], [1, 2, 4]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "not JSON"),
        ("[1, 2]", "hash_ids"),
        ('{"hash_ids": [1, true]}', "whole numbers"),
        ('{"hash_ids": [1.5]}', "whole numbers"),
        ('{"requests": [{"t": 0}]}', "hash_ids"),
        ('{"requests": [], "hash_id_scope": "user"}', "local or global"),
        pytest.param('{"requests": [' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (tmp_path / "trace").write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(StartupError, match=f"line 4: .*{cause}"):
        read_trace(tmp_path / "trace")


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-12], lambda b: b[:-8] + bytes(8), lambda b: b[:10] + b"\xff" + b[11:]],
    ids=["cut short", "wrong checksum", "bad block"],
)
def test_a_damaged_gzip_file_is_refused(tmp_path, damage):
    (tmp_path / "trace.gz").write_bytes(damage(gzip.compress(CLEAN.encode())))
    with pytest.raises(StartupError, match=r"trace\.gz is a damaged or incomplete gzip file: \w"):
        read_trace(tmp_path / "trace.gz")


@pytest.mark.parametrize(
    ("limit", "text", "cause"),
    [
        ("_MAX_LINE_BYTES", " " * 1001, "a line larger"),
        ("_MAX_LINES", "\n" * 1001, "1,000 lines"),
        ("_MAX_REQUESTS", json.dumps({"requests": [{"hash_ids": []}] * 1001}), "1,000 requests"),
        ("_MAX_TOTAL_BLOCKS", CLEAN * 167, "1,000 blocks"),
    ],
    ids=["line", "lines", "requests", "blocks"],
)
def test_limits_apply_to_the_decompressed_trace(tmp_path, monkeypatch, limit, text, cause):
    monkeypatch.setattr(traces, limit, 1000)
    (tmp_path / "trace.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(StartupError, match=cause):
        read_trace(tmp_path / "trace.gz")


@pytest.mark.parametrize(("scope", "hits"), [("local", 4), ("global", 7), (None, 7)])
def test_sessions_share_blocks_unless_their_ids_are_local(tmp_path, scope, hits):
    subagent = {"type": "subagent", "hash_ids": None, "requests": [{"hash_ids": [1, 2, 3]}]}
    session = {"hash_id_scope": scope, "requests": [{"hash_ids": [1, 2]}, subagent]}
    trace = read_trace(write_lines(tmp_path / "trace", [session] * 2))
    assert offline.max_hit_blocks(trace) == hits


@pytest.mark.parametrize("repeats", [False, True])
def test_content_hashes_hit_only_after_the_same_prefix(tmp_path, repeats):
    rng = random.Random(0)
    choose = rng.choices if repeats else rng.sample
    requests = [choose(range(6), k=rng.randint(0, 6)) for _ in range(300)]
    trace = read_trace(write_lines(tmp_path / "trace", ({"hash_ids": ids} for ids in requests)))
    prefixes = [[tuple(ids[: n + 1]) for n in range(len(ids))] for ids in requests]
    assert sum(offline.play(trace, 50, "lru")) == naive_lru(prefixes, 50)
    assert offline.max_hit_blocks(trace) == naive_lru(prefixes, 10_000)


def test_a_request_longer_than_one_call_allows_is_served_in_part(tmp_path):
    limit = limits.BLOCKS_PER_CACHE_CALL.maximum
    trace = write_lines(tmp_path / "trace", [{"hash_ids": list(range(limit + 10))}] * 2)
    (row,) = json.loads(kvferry("replay", trace, "--blocks=1m", "--json").stdout)
    assert (row["hit_blocks"], row["total_blocks"]) == (limit, 2 * (limit + 10))


def test_the_command_shows_a_table_and_draws_a_plot(tmp_path):
    (trace := tmp_path / "$a$ trace.jsonl").write_text(CLEAN)
    result = kvferry("replay", trace, "--blocks=1, 2k", "--plot", tmp_path / "hits.svg")
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 1 16.67% 2,000 2 33.33% unlimited 2 33.33%" in " ".join(result.stdout.split())
    assert "capacity in blocks" in (tmp_path / "hits.svg").read_text()


@pytest.mark.slow
def test_a_live_cluster_gives_the_same_hits_and_the_right_bytes(cluster, new_group, tmp_path):
    group, requests = new_group(2, **POOLS), synthetic_trace("popular documents", 60)
    trace = write_lines(tmp_path / "trace", ({"hash_ids": ids} for ids in requests))
    options = f"--leader={cluster.address}", f"--group={group.name}", "--policy=lru", "--json"
    (row,) = json.loads(kvferry("replay", trace, *options).stdout)
    assert (row["blocks"], row["hit_blocks"]) == (64, naive_lru(requests, 64))
    assert row["hit_blocks"] > 0
    group.assert_drained()


def test_the_leader_variable_does_not_start_a_live_replay(cluster, tmp_path):
    (trace := tmp_path / "trace").write_text(CLEAN)
    result = kvferry("replay", trace, env=os.environ | {"KVFERRY_LEADER": cluster.address})
    assert (result.returncode, "give either --blocks" in result.stderr) == (2, True)
