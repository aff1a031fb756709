"""`kvferry bench`: the benchmarks, the chaos test and the soak test, each at a small size."""

import json

import pytest

from tests.support import kvferry


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_benchmark_gives_each_figure_with_its_baseline():
    figures = json.loads(kvferry("bench", "--quick", "--json").stdout)["figures"]
    by_name = {figure["name"]: figure for figure in figures}
    assert all(figure["value"] > 0 for figure in figures)
    assert "a lookup at half that load, 99th percentile" in by_name
    for name in (
        "device to host, shape A",
        "host to attached, shape B",
        "small transfers, pipelined",
        "a new leader ready, 10,000 blocks",
        "the same lookup",
        "re-split from 2 to 1 ranks, shape A",
        "gRPC alone, on that path",
        "leader CPU for a one-block store",
        "a lookup that misses, 4 groups",
    ):
        assert by_name[name]["ratio"] == by_name[name]["value"] / by_name[name]["baseline"]


@pytest.mark.slow
def test_a_short_chaos_run_passes():
    result = kvferry("bench", "--chaos", "--faults=6", "--seed=1", "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert sum(summary["faults"].values()) == 6
    assert {"hit", "hit from peer", "crossed"} <= set(summary["outcomes"])
    assert summary["checked_bytes"] > 0
    assert {"leader_lost", "worker_lost", "group_not_ready"} & set(summary["outcomes"])


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_soak_kills_no_leader_and_reports_each_footprint():
    result = kvferry("bench", "--soak=60", "--seed=1", "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert "kills of a leader" not in summary["faults"]
    assert [len(quarters) for quarters in summary["footprints"].values()] == [4] * 4


@pytest.mark.slow
def test_a_run_too_short_to_check_memory_does_not_say_that_it_stayed_flat():
    result = kvferry("bench", "--soak=1", "--seed=1")
    assert result.returncode == 0, result.stderr
    last_line = result.stdout.splitlines()[-1]
    assert last_line == "memory growth was not checked; that needs --soak 600 or more"
