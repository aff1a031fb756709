import codecs
import itertools
import json
import os
import random
from collections import OrderedDict

import numpy as np
import pytest

from kvferry.daemon.settings import StartupError
from kvferry_cli.replay import offline
from kvferry_cli.replay.trace import read_trace
from tests.support import POOLS, kvferry

CLEAN = '{"timestamp": 0, "hash_ids": [1, 2, 3]}\n{"timestamp": 5, "hash_ids": [1, 2, 4]}\n'


def made_up(kind, requests=1500):

    rng, ids = random.Random(kind), itertools.count()

    def new(least, most):
        return list(itertools.islice(ids, rng.randint(least, most)))

    if kind == "popular documents":
        documents = [new(4, 30) for _ in range(600)]
        chosen = rng.choices(documents, [1 / (rank + 1) for rank in range(600)], k=requests)
        return [document + new(1, 3) for document in chosen]
    timed = []
    while len(timed) < requests:
        prompt, at = [], len(timed)
        for _ in range(2 if kind == "each twice" else rng.choice([1, 1, 1, 8])):
            timed.append((at, prompt := prompt + new(2, 12)))
            at += rng.expovariate(1 / 150)
    return [prompt for _, prompt in sorted(timed)]


def hit_blocks(requests, blocks, policy):
    return sum(offline.play([np.array(ids, np.uint64) for ids in requests], blocks, policy))


def naive_lru(requests, blocks):
    cache, hits = OrderedDict(), 0
    for ids in requests:
        hits += len(list(itertools.takewhile(cache.__contains__, ids)))
        for block in reversed(ids):
            cache[block] = cache.pop(block, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("kind", ["popular documents", "each twice", "a few long conversations"])
def test_lru_is_exact_and_the_default_does_better(kind):
    requests = made_up(kind)
    assert hit_blocks(requests, 1000, "learned") > naive_lru(requests, 1000)
    assert hit_blocks(requests[:500], 500, "lru") == naive_lru(requests[:500], 500)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif("MOONCAKE_TRACE" not in os.environ, reason="MOONCAKE_TRACE names no file")
@pytest.mark.parametrize(
    ("blocks", "lru", "least_share"),
    [
        (1000, 12847, 0),
        (5000, 32260, 0.16),
        (10000, 61046, 0.23),
        (30000, 93978, 0),
        (50000, 102290, 0),
    ],
)
def test_mooncakes_conversations_give_the_known_figures(blocks, lru, least_share):
    def replay(policy):
        options = f"--blocks={blocks}", f"--policy={policy}", "--json"
        return json.loads(kvferry("replay", os.environ["MOONCAKE_TRACE"], *options).stdout)[0]

    assert replay("lru") == {"blocks": blocks, "hit_blocks": lru, "total_blocks": 288_500}
    assert replay("learned")["hit_blocks"] >= max(lru, least_share * 288_500)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        ("\n \n" + CLEAN.replace("\n", "\n\n\ufeff").replace("2, 4]", '"2", 4.0]')).encode(),
        CLEAN.replace("{", '{"user": "Zoë\u2026", ').rstrip().encode("cp1252"),
        CLEAN.replace("{", '{"text": "a\u2028b", ').encode(),
    ],
)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "trace").write_bytes(saved)
    assert [ids.tolist() for ids in read_trace(tmp_path / "trace")] == [[1, 2, 3], [1, 2, 4]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "not JSON"),
        ("[1, 2]", "hash_ids"),
        ('{"hash_ids": [1, true]}', "whole numbers"),
        ('{"hash_ids": [1.5]}', "whole numbers"),
        ('{"hash_ids": [1, 1]}', "twice"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (tmp_path / "trace").write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(StartupError, match=f"line 4: .*{cause}"):
        read_trace(tmp_path / "trace")


def test_the_command_shows_a_table_and_draws_a_plot(tmp_path):
    (trace := tmp_path / "$a$ trace.jsonl").write_text(CLEAN)
    result = kvferry("replay", trace, "--blocks=1, 2k", "--plot", tmp_path / "hits.svg")
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 1 16.67% 2,000 2 33.33% unlimited 2 33.33%" in " ".join(result.stdout.split())
    assert "capacity in blocks" in (tmp_path / "hits.svg").read_text()


def test_a_live_cluster_gives_the_same_hits_and_the_right_bytes(cluster, new_group, tmp_path):
    group, requests = new_group(2, **POOLS), made_up("popular documents", 60)
    lines = (json.dumps({"hash_ids": ids}) for ids in requests)
    (trace := tmp_path / "trace").write_text("\n".join(lines))
    options = f"--leader={cluster.address}", f"--group={group.name}", "--policy=lru", "--json"
    (row,) = json.loads(kvferry("replay", trace, *options).stdout)
    assert (row["blocks"], row["hit_blocks"]) == (64, naive_lru(requests, 64))
    assert row["hit_blocks"] > 0
    group.assert_drained()


def test_a_variable_never_aims_it_at_a_cluster(cluster, tmp_path):
    (trace := tmp_path / "trace").write_text(CLEAN)
    result = kvferry("replay", trace, env=os.environ | {"KVFERRY_LEADER": cluster.address})
    assert (result.returncode, "give either --blocks" in result.stderr) == (2, True)
