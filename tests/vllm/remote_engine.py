"""Runs engine_process.py in the environment that VLLM_ENV names, and calls its methods."""

import contextlib
import json
import os
import random
import signal
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

from kvferry_bench.vllm_engine import LOCAL_ENVIRONMENT
from tests.support import ROOT, wait_until

MARKS = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif("VLLM_ENV" not in os.environ, reason="VLLM_ENV names no vLLM environment"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
B = 32  # The number of tokens in a block.
_OPTIONS = {
    "model": SMOL,
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "block_size": B,
    "max_model_len": 512,
    "kv_cache_memory_bytes": 256 << 20,
}
_ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # Tests send functions to the ranks' processes.
}


def script(name):
    """Return the command that runs a script of this folder with vLLM's Python."""
    return [Path(os.environ["VLLM_ENV"], "bin/python"), "-P", Path(__file__).with_name(name)]


def vllm_minor_version():
    """Return the 36 of 0.36, for the vLLM that the tests run."""
    packages = Path(os.environ["VLLM_ENV"]).glob("lib/python*/site-packages")
    [vllm] = distributions(name="vllm", path=list(map(str, packages)))
    return int(vllm.version.split(".")[1])


def can_speculate():
    """Return whether this version of vLLM has speculative decoding on a CPU."""
    return vllm_minor_version() == 33


def write_model(folder, seed=0):
    subprocess.run([*script("write_tiny_model.py"), folder, str(seed)], check=True)
    return folder


def prompt(seed, length=150):
    return random.Random(seed).choices(range(10, 500), k=length)


@contextlib.contextmanager
def running(command, environment=(), **options):
    """Run a command, and on exit stop it and all of its children.

    They get SIGTERM first, so that they have time to remove their shared memory.
    """
    environment = os.environ | _ENVIRONMENT | dict(environment)
    options |= {"text": True, "env": environment, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Engine:
    """A vLLM engine in another process. Unknown methods are forwarded to that process."""

    def __init__(self, config=None, environment=(), stderr=None, **options):
        options = json.dumps(_OPTIONS | {"kv_transfer_config": config} | options, default=str)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self._running = running([*script("engine_process.py"), options], environment, **pipes)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.process = stack.enter_context(self._running)
            self._answer()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __getattr__(self, method):
        def call(*arguments, **options):
            print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
            return self._answer()

        return call

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def generate(self, tokens, **options):
        self.add("only", tokens, **options)
        return self.finish()["only"]

    def prefill(self, tokens, **options):
        """Prefill the tokens, and return the `kv_transfer_params` for a decode engine."""
        output = self.generate(tokens, new=1, params={"do_remote_decode": True}, **options)
        params = output["params"]
        # The decode engine would report this count as its own cached tokens.
        del params["remote_prefill_cached_tokens"]
        return params

    def _answer(self):
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"the engine has exited with {self.process.wait()}")
        return json.loads(line)


def same(output, expected, tolerance=2e-3):
    """Return whether the tokens are equal, and their log-probabilities equal up to rounding."""
    close = output["logprob"] == pytest.approx(expected["logprob"], abs=tolerance)
    return output["tokens"] == expected["tokens"] and close


def wait_idle(engine):
    """Wait until the connector is connected and pins no block, then overwrite the engine's KV."""
    idle = {"held": 0, "requests": 0, "connected": True}
    wait_until(lambda: idle.items() <= engine.status().items())
    engine.scramble()


def run(engine, tokens, **options):
    """Generate on an idle engine, whose own memory holds no usable KV."""
    wait_idle(engine)
    return engine.generate(tokens, **options)
