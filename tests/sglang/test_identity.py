"""Which of SGLang's real flags, variables and files change an engine's identity."""

import os
import shutil
import time
from fnmatch import fnmatchcase

import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.server_args import ServerArgs

from kvferry import Unsupported
from kvferry_sglang import identity, known_settings
from kvferry_sglang.settings import Settings
from tests.sglang.engines import write_model

CPU = {"device": "cpu", "attention_backend": "torch_native", "grammar_backend": "none"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def identify(model, monkeypatch):
    """Return the identity of an engine that starts now."""

    def identify(model_id=None, started_ns=None, **flags):
        monkeypatch.setattr(identity, "_started_ns", lambda: started_ns or time.time_ns())
        environment = dict(os.environ)  # SGLang sets variables for some of its flags.
        try:
            given = ServerArgs(**{"model_path": str(model)} | CPU | flags)
            given.resolve_once()
            given.check_server_args()
            runtime_context.publish(given, role="test")
            name = runtime_context.get_serving().served_model_name
            return identity.compute_identity(Settings(model_id=model_id), f"{name}-dtype_float32")
        finally:
            runtime_context.reset_context()
            os.environ.clear()
            os.environ.update(environment)

    return identify


def write_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(weights)
    return {"lora_paths": [f"name={folder}"]}


def test_flags_that_change_no_kv_change_no_identity(identify, model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    flags = {
        "model_path": str(moved),
        "served_model_name": "other",
        "port": 1234,
        "api_key": "secret",
        "mem_fraction_static": 0.5,
        "max_running_requests": 7,
        "chunked_prefill_size": 512,
        "context_length": 1024,
        "enable_metrics": True,
        "enable_hierarchical_cache": True,
        "hicache_ratio": 3,
        "random_seed": 5,
    }
    assert identify(**flags) == identify()


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bfloat16"},
        {"json_model_override_args": '{"rms_norm_eps": 0.01}'},
        {"weight_version": "2"},
        {"load_format": "dummy"},
        {"model_impl": "transformers"},
        {"mamba_ssm_dtype": "bfloat16"},
        {"model_id": "named"},
    ],
    ids=str,
)
def test_each_flag_that_may_change_kv_changes_the_identity(identify, flags):
    flags = flags | {"random_seed": 1}
    assert identify(**flags) == identify(**flags) != identify()


def test_an_unknown_variable_counts_and_those_of_a_kubernetes_service_do_not(identify, monkeypatch):
    plain = identify()
    for name in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_30000_TCP_ADDR", "DECODE_SERVICE_PORT"):
        monkeypatch.setenv(f"SGLANG_{name}", "1")
    assert identify() == plain
    monkeypatch.setenv("SGLANG_NEW_WAY_TO_ROUND", "1")
    assert identify() != plain


def test_the_contents_of_a_file_that_a_flag_names_count(identify, tmp_path):
    identities = set()
    for scales in ("1", "2", "1"):
        (tmp_path / "scales.json").write_text(scales)
        identities.add(identify(quantization_param_path=str(tmp_path / "scales.json")))
    assert len(identities) == 2


def test_an_adapter_with_new_weights_at_its_old_path_changes_the_identity(identify, tmp_path):
    first, other, again = (identify(**write_adapter(tmp_path / "a", text)) for text in "xyx")
    assert first == again != other


def test_files_that_change_while_the_engine_starts_give_an_identity_of_its_own(identify, tmp_path):
    started_ns = time.time_ns() - 20_000_000  # A file's time is coarser than the clock.
    for flags in (write_adapter(tmp_path / "a", "x"), {"model_path": str(write_model(tmp_path))}):
        assert identify(started_ns=started_ns, **flags) != identify(started_ns=started_ns, **flags)


def test_weights_that_cannot_be_seen_need_a_name(identify, model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    for flags in (
        {"model_path": str(tmp_path)},
        {"load_format": "npcache"},
        {"weight_cache_mode": "client"},
    ):
        with pytest.raises(Unsupported, match="model_id"):
            identify(**flags)
        assert identify("named", **flags) == identify("named", **flags)


def test_one_machine_with_other_files_changes_the_engines_identity():
    assert identity.join_identities(["a", "a"]) == "a"
    assert len({identity.join_identities(list(each)) for each in ("a", "b", "ab", "ba")}) == 4


def test_each_pattern_matches_a_flag_and_none_hides_one_of_the_model():
    flags = namespace_of(ServerArgs)
    patterns = (known_settings.IGNORED + known_settings.HASHED_ELSEWHERE).split()
    assert [p for p in patterns if not any(fnmatchcase(flag, p) for flag in flags)] == []
    ignored = {f for f in flags if any(fnmatchcase(f, p) for p in known_settings.IGNORED.split())}
    of_the_model = {f for f in ignored if flags[f] in ("model", "exec.mamba", "exec.moe", "mm")}
    assert {f for f in of_the_model if not fnmatchcase(f, "weight_loader_*")} == {
        "download_dir",
        "elastic_ep_reuse_cuda_graph",
        "elastic_ep_scale_timeout",
        "media_url_timeout",
        "weight_cache_timeout",
    }
