"""Hits in real SGLang servers, compared with cold runs."""

import contextlib

import pytest

from kvferry import Client
from kvferry_bench.sglang_server import download
from kvferry_engine.local_cluster import LocalCluster
from tests.sglang.engines import (
    HIT,
    LATENT,
    LLAMA,
    SMOL,
    WINDOWED,
    Output,
    new_prompt,
    serve,
    write_model,
)
from tests.support import PORT, Group, metric, restart, wait_until

pytestmark = pytest.mark.timeout(900)
# After a hit, the last tokens are computed in a batch of another shape, which changes the rounding.
ROUNDING = 1e-4
MODELS = {
    "SmolLM2": (None, {}),
    "two ranks": (LLAMA, {"tp_size": 2}),
    "two unequal stages": (LLAMA | {"num_hidden_layers": 5}, {"pp_size": 2}),
    "latent": (LATENT, {}),
    "latent on two ranks": (LATENT, {"tp_size": 2}),
    "sliding window": (
        WINDOWED | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
        {},
    ),
}


@contextlib.contextmanager
def two_groups(tmp_path):
    with LocalCluster() as cluster, Client(cluster.address) as client:
        disk = {"disk_dir": tmp_path / "disk", "disk_size": "256m"}
        first = cluster.add_group(group="a", host_size="512m", **disk, **PORT)
        other = cluster.add_group(group="b", host_size="512m", **PORT)
        yield cluster, Group(client, first, "a"), Group(client, other, "b")


def hit_blocks(group, source):
    return group.state().cache.sources[source].hit_blocks


def test_a_real_model_hits_after_its_engine_restarts(tmp_path):
    model, prompt, fault = download(SMOL), new_prompt(), tmp_path / "fault"
    with two_groups(tmp_path) as (cluster, group, _):
        settings = {"leader": cluster.address, "group": "a"}
        with serve(model, settings) as server:
            cold = Output(server, prompt)
            server.flush_cache()
            assert metric(server, "sglang:backuped_tokens_total") == HIT
        with serve(model, settings, fault) as server:
            hit = Output(server, prompt)
            assert (cold.hit, hit.hit, hit.distance(cold) < ROUNDING) == (0, HIT, True)
            wait_until(lambda: metric(server, "sglang:prefetch_pgs_sum") == HIT // 64)
            assert metric(server, "sglang:prefetch_bandwidth_sum") > 0
            host = group.state().cache.sources["host"]
            assert (host.hit_blocks, host.loaded_bytes) == (HIT // 64, HIT * 30 * 2 * 3 * 64 * 4)
            fault.write_text("damage")
            assert Output(server, prompt).distance(cold) > 100 * ROUNDING


@pytest.mark.matrix
@pytest.mark.parametrize("name", MODELS)
def test_hits_from_each_source_equal_a_run_without_kvferry(name, tmp_path):
    (config, flags), prompt, fault = MODELS[name], new_prompt(), tmp_path / "fault"
    model = write_model(tmp_path / "model", config) if config else download(SMOL)
    with serve(model, None, **flags) as server:
        plain = Output(server, prompt)
    with two_groups(tmp_path) as (cluster, first, other):
        settings, outputs = {"leader": cluster.address, "group": "a"}, {}
        with serve(model, settings, **flags) as server:
            cold = Output(server, prompt)
            server.flush_cache()
            first.assert_drained()
        if name == "latent on two ranks":
            assert first.state().cache.tiers["host"].used == HIT // 64
        with serve(model, settings, **flags) as server:
            outputs["restart"] = Output(server, prompt)
            assert hit_blocks(first, "host")
            first.assert_drained()
            for daemon in (cluster.leader, *first.workers):
                daemon.kill()
            for daemon in (cluster.leader, *first.workers):
                restart(daemon)
            # A request would store its prompt again, so another one shows that the engine is back.
            probe = new_prompt()
            wait_until(lambda: Output(server, probe).hit == HIT, timeout_s=60)
            outputs["disk"] = Output(server, prompt)
            assert hit_blocks(first, "disk")
        with serve(model, settings | {"group": "b"}, fault, **flags) as server:
            outputs["peer"] = Output(server, prompt)
            assert hit_blocks(other, "peer")
            fault.write_text("damage")
            damaged = Output(server, prompt)
    distances = {source: output.distance(plain) for source, output in outputs.items()}
    print(name, "cold", cold.distance(plain), distances, "damaged", damaged.distance(plain))
    assert [output.hit for output in (cold, *outputs.values())] == [0, HIT, HIT, HIT]
    assert max(distances.values()) < cold.distance(plain) + ROUNDING
    assert damaged.distance(plain) > 100 * ROUNDING
