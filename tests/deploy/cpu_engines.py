"""Runs a real engine in a container with no engine image, by mounting this machine's CPU build.

VLLM_ENV and SGLANG_ENV name the environments. The model must be in Hugging Face's local cache.
"""

import json
import os
import subprocess
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(100, 700))
# With its own prefix cache off, or emptied, an engine's hits can only be kvferry's.
_FLAGS = {
    "vllm": "--dtype=float32 --enforce-eager --max-model-len=1024 --kv-cache-memory-bytes=128M"
    " --gpu-memory-utilization=0.25 --no-enable-prefix-caching",
    "sglang": "--device=cpu --dtype=float32 --attention-backend=torch_native --grammar-backend=none"
    " --disable-overlap-schedule --max-total-tokens=2048 --sleep-on-idle"
    " --hicache-io-backend=direct --hicache-mem-layout=page_first_direct"
    " --hicache-storage-prefetch-policy=wait_complete",
}
_VARIABLES = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP"], "127.0.0.1"),
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "passive",
}


class CpuEngine(NamedTuple):
    """What a container needs: folders to mount at their own paths, variables and further flags."""

    folders: list[str]
    variables: dict[str, str]
    flags: list[str]


def find_engine(name, tmp_path):
    """Describe "vllm" or "sglang", or skip the test if its environment is not there."""
    variable = f"{name.upper()}_ENV"
    if not (environment := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set")
    program = "import sys, huggingface_hub.constants as c; print(sys.base_prefix, c.HF_HUB_CACHE)"
    python, models = subprocess.check_output(
        [f"{environment}/bin/python", "-c", program], text=True
    ).split()
    model = next(Path(models, f"models--{MODEL.replace('/', '--')}/snapshots").glob("*"), None)
    if model is None:
        pytest.skip(f"{MODEL} has not been downloaded")
    # A vLLM that is built from its source may lack the command.
    (command := tmp_path / "vllm").write_text(
        '#!/bin/sh\nexec python -m vllm.entrypoints.cli.main "$@"'
    )
    command.chmod(0o755)
    variables = {"MODEL": str(model), "PATH": f"{environment}/bin:{tmp_path}:/usr/bin:/bin"}
    variables["TORCH_EXTENSIONS_DIR"] = f"{environment}/cache/torch_extensions"
    folders = sorted({environment, python, models, str(ROOT), str(tmp_path), "/usr"})
    return CpuEngine(folders, _VARIABLES | variables, _FLAGS[name].split())


def generate(name, address):
    """Send the prompt to an engine. Return its text, and how many tokens were hits."""
    if name == "vllm":
        answer = _post(address, "/v1/completions", prompt=PROMPT, max_tokens=8, temperature=0)
        details = answer["usage"]["prompt_tokens_details"] or {}
        return answer["choices"][0]["text"], details.get("cached_tokens", 0)
    options = {"max_new_tokens": 8, "temperature": 0}
    answer = _post(address, "/generate", input_ids=PROMPT, sampling_params=options)
    return answer["text"], answer["meta_info"]["cached_tokens"]


def _post(address, path, **body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode(), headers)
    with opener.open(request, timeout=300) as response:
        return json.load(response)
