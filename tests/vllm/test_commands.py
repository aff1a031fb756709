"""The commands that the manual gives to users of vLLM."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support import ROOT, wait_until
from tests.vllm.remote_engine import MARKS, SMOL, running

pytestmark = MARKS
ON_A_CPU = "--dtype float32 --enforce-eager --max-model-len 1024 --kv-cache-memory-bytes 256M"


def program(name):
    return Path(os.environ["VLLM_ENV"], "bin", name)


def test_the_manual_leads_to_a_first_hit(tmp_path):
    serve, ask, *_ = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/vllm.md").read_text(), re.S)
    arguments = shlex.split(serve.partition("vllm ")[2].replace("\\\n", "") + ON_A_CPU)
    command = [program("python"), "-m", "vllm.entrypoints.cli.main", *arguments, "--uds", "socket"]
    curl = "curl --unix-socket socket"

    def shell(script):
        return subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)

    with running(command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, cwd=tmp_path) as server:
        wait_until(lambda: server.poll() or (tmp_path / "socket").exists(), 300)
        shell(f"{curl} --retry 300 --retry-delay 1 --retry-connrefused localhost/health")
        answers = shell(ask.replace("curl", curl)).stdout
    assert re.findall(r"\d+", answers) == ["0", "256"]


def test_the_benchmark_runs():
    command = [program("kvferry"), "bench", "--vllm", SMOL, "--quick", "--json"]
    with running(command, stdout=subprocess.PIPE) as bench:
        figures = json.loads(bench.communicate()[0])["figures"]
    assert {"cold", "no connector"} <= {figure["baseline_name"] for figure in figures}
