"""The `kvferry` commands, run as a user runs them."""

import contextlib
import importlib.metadata
import json
import os
import re
import signal
from pathlib import Path

import pytest

from kvferry import Client
from tests.support import ANY_PORT, BLOCK_BYTES, http_get, kvferry, up, wait_until
from tests.vllm.model_configs import nemotron_h, qwen3_next, write_config

SMALL_GROUP = ["--ranks=2", "--block-bytes=4k", "--host-size=1m"]


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def processes_with_variable(variable):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path] if variable.encode() in path.read_bytes() else []
    return found


@pytest.mark.parametrize(
    ("victim", "signal_number", "status"),
    [("up", signal.SIGTERM, 0), ("up", signal.SIGKILL, -9), ("worker", signal.SIGKILL, 1)],
)
@pytest.mark.slow
def test_up_starts_a_ready_group_and_leaves_nothing_behind(victim, signal_number, status):
    with up(*SMALL_GROUP) as (process, line), Client(line["address"]) as client:
        group = client.state().groups["default"]
        assert (group.ready, group.pools["host"].capacity) == (True, 256)
        assert http_get(line["metrics"], "/readyz")[0] == 200
        pids = [line["pid"], *(worker.pid for worker in group.workers.values())]
        os.kill(process.pid if victim == "up" else pids[-1], signal_number)
        assert process.wait(60) == status
        wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.slow
def test_up_can_add_workers_to_a_running_leader(cluster, client):
    with up(*SMALL_GROUP, "--leader", cluster.address, "--group", "added") as (_, line):
        assert line["address"] == cluster.address
        assert client.state().groups["added"].ready


@pytest.mark.parametrize(("flags", "block_tokens"), [([], 1088), (["--block-tokens=16"], 1040)])
@pytest.mark.slow
def test_up_sizes_a_hybrid_models_blocks_as_layout_does(tmp_path, flags, block_tokens):
    flags = ["--model", write_config(tmp_path, nemotron_h("M*")), *flags]
    shape = json.loads(kvferry("layout", *flags, "--json").stdout)
    with up(*flags, "--host-size=256m") as (_, line), Client(line["address"]) as client:
        group = client.state().groups["default"]
        assert group.format.block_tokens == shape["format"]["block_tokens"] == block_tokens
        assert group.pools["host"].capacity == (256 << 20) // shape["block_bytes"]


def test_status_shows_groups_pools_and_workers(cluster, group):
    text = kvferry("status", "--leader", cluster.address).stdout
    assert "group default: ready, 2 of 2 ranks" in text
    assert f"{group.workers[1].pid} on" in text
    state = json.loads(kvferry("status", "--leader", cluster.address, "--json").stdout)
    assert state["groups"]["default"]["pools"]["host"]["capacity"] == 64


def test_transfer_copies_blocks_or_prints_why_it_was_refused(cluster, group):
    data, leader = group.fill("device", range(4)), f"--leader={cluster.address}"
    done = kvferry("transfer", "device:0-3", "default/host:8-11", leader, "--json")
    assert json.loads(done.stdout)["bytes"] == 8 * BLOCK_BYTES
    assert group.read("host", range(8, 12)) == data
    refused = kvferry("transfer", "device:0-3", "host:8", leader)
    assert refused.returncode == 1
    assert refused.stderr == "kvferry: COUNT_MISMATCH: 4 source blocks but 1 target blocks\n"


def test_the_version_flag_prints_the_installed_version():
    assert kvferry("--version").stdout == f"kvferry {importlib.metadata.version('kvferry')}\n"


def test_layout_gives_one_ranks_share(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = "layout", "--model", tmp_path, "--ranks", 2, "--dtype", "half"
    assert json.loads(kvferry(*arguments, "--json").stdout)["block_bytes"] == 12 * 768 * 16 * 2
    assert "288 KiB on each rank" in kvferry(*arguments).stdout


def test_layout_shows_the_layer_groups_of_a_hybrid_model(tmp_path):
    write_config(tmp_path, qwen3_next())
    arguments = "layout", "--model", tmp_path, "--ranks", 2
    text = kvferry(*arguments).stdout
    assert "block:  576 tokens, 6.75 MiB on each rank" in text
    assert text in Path(__file__).parents[2].joinpath("docs/commands.md").read_text()
    shape = json.loads(kvferry(*arguments, "--json").stdout)
    assert (shape["token_bytes"], shape["state_bytes"]) == (12 << 10, 3 * shape["block_bytes"])
    assert [group["kind"] for group in shape["layer_groups"]].count("recurrent state") == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("worker --host-size lots", "--host-size cannot be 'lots'"),
        ("worker --host-size 900T", "the pools need 900 TiB of memory"),
        ("up --ranks 2 --host-size 400T", "the pools need 800 TiB of memory"),
        ("worker --rank 2 --ranks 2", "--rank 2 needs --ranks of 3"),
        ("worker --block-bytes 1m --host-size 1k", "less than one block"),
        ("worker --disk-size 1g", "needs both --disk-size and --disk-dir"),
        ("worker --block-bytes 1m --disk-size 1m --disk-dir .", "less than one block"),
        ("worker --disk-size 1 --disk-dir .", "less than one block"),
        ("worker --disk-size 900P --disk-dir .", "has room for only"),
        ("worker --disk-size 1g --disk-dir /dev/null/pool", "Not a directory"),
        ("worker --block-bytes 10 --segments 3", "3 equal --segments"),
        ("worker --model /no/such/config.json", "No such file"),
        ("worker --group ../up", "not a group name"),
        ("leader --listen 7420", "HOST:PORT"),
        ("leader --lisen x", "--lisen"),
        ("leader --config /no/such.toml", "No such file"),
        ("layout", "give --model"),
    ],
)
def test_a_wrong_setting_gets_one_clear_line(cluster, tmp_path, arguments, cause):
    environment = os.environ | {"KVFERRY_LEADER": cluster.address}
    result = kvferry(*arguments.split(), env=environment, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in line


@pytest.mark.parametrize("command", ["leader", "up"])
@pytest.mark.parametrize("port", ["listen", "metrics"])
def test_a_second_leader_on_a_taken_port_exits_and_names_it(cluster, command, port):
    taken = cluster.address if port == "listen" else cluster.leader.metrics
    result = kvferry(command, *ANY_PORT, f"--{port}", taken)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert f"{taken}: Address already in use" in line


def test_asking_for_a_gpu_where_there_is_none_is_an_error(cluster):
    no_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = kvferry("worker", "--leader", cluster.address, "--gpu", "0", env=no_gpus)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch("kvferry: (there is no GPU|CUDA needs cuda-bindings).*\n", result.stderr)


@pytest.mark.slow
def test_the_demo_checks_its_bytes_and_leaves_nothing_running(cluster, tmp_path):
    variables = {"MARK": str(tmp_path), "KVFERRY_LEADER": cluster.address}
    result = kvferry("demo", env=os.environ | variables)
    assert cluster.address not in result.stdout
    assert (result.returncode, result.stderr) == (0, "")
    for words in (
        "GB/s",
        "byte for byte",
        "empty transfer",
        "CountMismatch: 3 source",
        "lookup: 1024 tokens",
    ):
        assert words in result.stdout
    assert not processes_with_variable(f"MARK={tmp_path}")
