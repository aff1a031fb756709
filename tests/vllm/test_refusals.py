"""Versions of vLLM and kinds of model that the connector cannot be sure to serve correctly."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from kvferry_bench.vllm_engine import connector_config
from tests.vllm.families import LATENT, LLAMA, Family
from tests.vllm.remote_engine import MARKS, Engine, running, vllm_minor_version

pytestmark = MARKS
DUMMY = {"load_format": "dummy"}


def import_connector(version, setup=""):
    """Import the connector as if vLLM had this version. Return whether that worked, and the log."""
    code = f"import vllm; vllm.__version__ = {version!r}\n{setup}\n"
    return run_in_vllm(code + "from kvferry_vllm import KvferryConnector")


def run_in_vllm(code):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with running([Path(os.environ["VLLM_ENV"], "bin/python"), "-c", code], **pipes) as process:
        output = process.communicate()[0]
    return process.returncode == 0, output


def test_an_earlier_version_is_refused():
    imported, output = import_connector("0.32.1")
    assert not imported
    assert "kvferry supports vLLM 0.33 to 0.36, and this is 0.32.1" in output


def test_a_later_version_gets_a_warning_if_its_interface_fits_and_is_otherwise_refused():
    if vllm_minor_version() < 36:
        pytest.skip("only the newest version can pass for a later one")
    imported, output = import_connector("0.99.0")
    assert imported
    assert "kvferry has been tested with vLLM 0.33 to 0.36, and this is 0.99.0" in output
    drop_a_hook = "from vllm.v1.core.block_pool import BlockPool; del BlockPool.touch"
    imported, output = import_connector("0.99.0", drop_a_hook)
    assert not imported
    assert "kvferry supports vLLM 0.33 to 0.36, and this is 0.99.0, which has no touch" in output


@pytest.mark.parametrize(
    ("family", "words"),
    [
        (Family(LATENT, {"block_size": 16}), "latent attention ignores a loaded prefix"),
        (
            Family({"model_type": "hrm_text", "architectures": ["HrmTextForCausalLM"]}, DUMMY),
            "does not know (non-causal attention)",
        ),
    ],
    ids=["latent attention on a CPU", "a prefix LM"],
)
@pytest.mark.matrix
def test_a_model_whose_hits_would_be_wrong_is_refused(family, words, tmp_path):
    options = family.write(tmp_path / "model")
    with (tmp_path / "log").open("w") as log, pytest.raises(ChildProcessError):
        with Engine(connector_config(host_size="16MiB"), stderr=log, **options):
            pass
    assert words in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("known", "kind"), [("KNOWN_MANAGERS", "FullAttentionManager"), ("KNOWN_SPECS", "Spec")]
)
@pytest.mark.matrix
def test_a_kind_of_layer_that_the_connector_does_not_know_is_refused_by_name(known, kind, tmp_path):
    """The connector is made to forget a kind, since no model that runs here has a new one."""
    options = Family(LLAMA, DUMMY).write(tmp_path)
    started, output = run_in_vllm(
        f"import vllm, kvferry_vllm.compatibility as checks; checks.{known}.clear()\n"
        f"vllm.LLM({str(options['model'])!r}, load_format='dummy', skip_tokenizer_init=True,"
        " enforce_eager=True, kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.1,"
        f" kv_transfer_config={connector_config(host_size='16MiB')!r})"
    )
    assert not started
    assert re.search(rf"a kind that kvferry does not know \(\w*{kind}\)", output)
