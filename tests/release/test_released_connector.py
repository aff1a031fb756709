"""The first release's vLLM connector, in the one vLLM that it supports, with today's daemons."""

import os
from pathlib import Path

import pytest

from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from tests.support import ROOT, wait_until
from tests.vllm.remote_engine import MARKS, B, Engine, prompt, run, same, vllm_minor_version

RELEASED_PYTHON = os.environ.get("RELEASED_PYTHON", "")
pytestmark = [*MARKS, pytest.mark.skipif(not RELEASED_PYTHON, reason="run `make test-released`")]


def test_the_released_connector_hits_and_todays_hits_its_blocks_with_the_same_settings(tmp_path):
    if vllm_minor_version() != 33:
        pytest.skip("the released connector needs vLLM 0.33")
    release = Path(RELEASED_PYTHON).parents[2]
    released_code = {"PYTHONPATH": f"{release}/common:{release}/connectors:{ROOT}"}
    (token_file := tmp_path / "token").write_text("secret\n")
    tokens = prompt(0)
    with LocalCluster(token="secret") as cluster:
        cluster.add_group(group="g", host_size="1g", token="secret")
        settings = {"group": "g", "model_id": "m", "handoff_timeout": 30, "token_file": token_file}
        config = connector_config(leader=cluster.address, tls=False, **settings)
        with Engine(config, released_code) as engine:
            assert Path(engine.file_of("kvferry_vllm")).is_relative_to(release)
            cold = engine.generate(tokens)
            wait_until(lambda: engine.generate(tokens)["cached"] == 4 * B, 120)
            engine.generate(prompt(1))
            assert (cold["cached"], same(engine.generate(tokens), cold)) == (0, True)
        with Engine(config) as engine:
            warm = run(engine, tokens)
            assert (warm["cached"], same(warm, cold)) == (4 * B, True)
