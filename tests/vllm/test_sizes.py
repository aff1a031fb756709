"""Compares the sizes that --model computes with the caches that vLLM plans for the same configs."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from kvferry_worker.model.layer_groups import LayerGroup
from kvferry_worker.model.shape import read_model
from tests.vllm import model_configs as configs
from tests.vllm.remote_engine import MARKS, running, script, vllm_minor_version

pytestmark = MARKS

MODELS = {
    "Qwen3-Next": configs.qwen3_next(),
    "Qwen3.5": configs.qwen3_5(),
    "DeepSeek V3.2": configs.deepseek_v32(),
    "DeepSeek V4": configs.deepseek_v4(),
    "GLM-5": configs.glm_5(),
    "Gemma 4": configs.gemma_4(),
    "Gemma 4 with shared KV": configs.gemma_4_shared(),
    "Kimi K3": configs.kimi_k3(),
    "Nemotron-H": configs.nemotron_h(),
}
# Each row has the ranks, the block's tokens and the dtype.
FLAGS = [(1, None, "auto"), (2, 512, "auto"), (4, None, "fp8"), (8, None, "auto")]
CASES = {f"{name}, {flags}": (config, *flags) for name, config in MODELS.items() for flags in FLAGS}
CASES |= {name: (config, 2, None, "auto") for name, config in configs.VARIANTS.items()}
CASES |= {
    "Qwen in blocks of 16": (configs.qwen3_next(8), 1, 16, "fp8_e5m2"),
    "Qwen in blocks of 48": (configs.qwen3_5(8), 16, 48, "auto"),
    "Qwen in blocks larger than its state": (configs.qwen3_5(8), 1, 2048, "float16"),
    "Kimi in blocks of 16": (configs.kimi_k3(8), 32, 16, "auto"),
    "Kimi in blocks of 144": (configs.kimi_k3(8), 8, 144, "auto"),
    "Nemotron in blocks of 16": (configs.nemotron_h(), 1, 16, "auto"),
    "Nemotron in float32": (configs.nemotron_h(), 2, None, "float32"),
    "Gemma in blocks of 16": (configs.gemma_4(12), 16, 16, "fp8"),
    "DeepSeek V4 in bfloat16 and long blocks": (configs.deepseek_v4(7), 1, 768, "bfloat16"),
    "DeepSeek V4 in bfloat16": (configs.deepseek_v4(), 1, None, "bfloat16"),
}


def engine_options(config, ranks, block_tokens, dtype):
    """Return the engine options that mean the same as --ranks, --block-tokens and --dtype."""
    options = {"tensor_parallel_size": ranks, "block_size": block_tokens}
    options["kv_cache_dtype" if dtype.startswith("fp8") else "dtype"] = dtype
    if config["model_type"] == "deepseek_v4" and dtype == "bfloat16":
        options["attention_backend"] = "FLASHINFER_MLA_SPARSE_DSV4"  # The default has only fp8.
    return options


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Return each case's folder, and what vLLM planned for it. One process plans them all."""
    if vllm_minor_version() < 36:
        pytest.skip("the sizes follow vLLM 0.36, and older releases plan their caches otherwise")
    root = tmp_path_factory.mktemp("models")
    cases = {
        name: (str(configs.write_config(root / str(index), case[0])), engine_options(*case))
        for index, (name, case) in enumerate(CASES.items())
    }
    environment = {"VLLM_CACHE_ROOT": str(root)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(script("measure_caches.py"), environment, **pipes) as process:
        results = json.loads(process.communicate(json.dumps(cases))[0])
    return {name: (Path(cases[name][0]), result) for name, result in results.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_block_and_the_layer_groups_are_those_that_vllm_plans(planned, name):
    folder, theirs = planned[name]
    assert "error" not in theirs, theirs["error"]
    ours = read_model(folder, *CASES[name][1:])
    assert Counter(ours.layer_groups) == Counter(LayerGroup(**g) for g in theirs["layer_groups"])
    assert ours.block_bytes == theirs["block_bytes"]


@pytest.mark.parametrize("name", MODELS)
def test_a_config_has_the_same_size_once_transformers_has_saved_it(planned, name, tmp_path):
    """transformers writes out every default, and renames some of the checkpoint's keys."""
    folder, theirs = planned[f"{name}, {FLAGS[0]}"]
    (tmp_path / "config.json").write_text(theirs["whole_config"])
    assert read_model(tmp_path, *FLAGS[0]) == read_model(folder, *FLAGS[0])
