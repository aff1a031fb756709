"""Which engines share blocks. Most cases only build vLLM's config from its command-line flags."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
from xxhash import xxh3_128_hexdigest

from kvferry import Client, Format, Prompt
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from tests.vllm.remote_engine import (
    MARKS,
    B,
    Engine,
    can_speculate,
    prompt,
    run,
    running,
    same,
    script,
    wait_idle,
    write_model,
)

pytestmark = MARKS
PREFILL = json.dumps(connector_config(leader="127.0.0.1:1") | {"kv_role": "kv_producer"})
DECODE = json.dumps(connector_config(leader="127.0.0.1:1", group="b") | {"kv_role": "kv_consumer"})
ONLINE = "--dtype bfloat16 --quantization online --quantization-config "
NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'"""
# Each case is a command line, in which a leading NAME=value sets a variable. Folders are in MODELS.
SHARING = [
    "",
    "--model copy --served-model-name other --seed 5 --trust-remote-code",
    f"--kv-transfer-config '{PREFILL}' --max-num-batched-tokens 8192 --enforce-eager",
    f"--kv-transfer-config '{DECODE}' --max-num-seqs 3 --max-model-len 256 --async-scheduling",
    "--no-enable-prefix-caching --kv-cache-memory-bytes 64M --num-gpu-blocks-override 9",
    "--data-parallel-size 2 --data-parallel-rpc-port 1234 --all2all-backend deepep_low_latency",
    "--enable-lora --max-loras 4 --max-lora-rank 64 --lora-dtype auto",
    "-O0",
    NGRAM,
    "--kv-cache-metrics --max-logprobs 5 --scheduling-policy priority --generation-config vllm",
    "VLLM_LOGGING_LEVEL=ERROR VLLM_PORT=1234 VLLM_API_KEY=secret VLLM_SERVICE_HOST=somewhere",
    "VLLM_USE_DEEP_GEMM=1 VLLM_FLOAT32_MATMUL_PRECISION=highest",
]
APART = [
    "--enable-lora --lora-target-modules o_proj",
    "--enable-lora --lora-target-modules qkv_proj",
    "--enable-lora --lora-dtype float16",
    "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0",
    "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 1",
    ONLINE + """'{"linear": "fp8_per_tensor"}'""",
    ONLINE + """'{"linear": "fp8_per_block"}'""",
    ONLINE + """'{"linear": "fp8_per_block", "ignore": ["*.0.*"]}'""",
    """--additional-config '{"a": 1, "b": [2]}'""",
    """--hf-overrides '{"rms_norm_eps": 0.1}'""",
    "--disable-sliding-window",
    "--load-format pt",
    "--linear-backend torch",
    "--worker-extension-cls somewhere.Extension",
    "--model-impl transformers",
    "--model-impl transformers --trust-remote-code --model code-1",
    "--model-impl transformers --trust-remote-code --model code-2",
    "--quantization awq --dtype bfloat16 --model groups-of-32",
    "--quantization awq --dtype bfloat16 --model groups-of-64",
    "VLLM_FLOAT32_MATMUL_PRECISION=medium",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY=uniform_random",
]
LORA = {"enable_lora": True, "max_num_batched_tokens": 200, "max_num_seqs": 4}
AWQ = {"bits": 4, "zero_point": True}
# Copies of the model, each with these files added.
MODELS = {
    "copy": {},
    "touched": {},
    "code-1": {"modeling.py": "SCALE = 1"},
    "code-2": {"modeling.py": "SCALE = 2"},
    "groups-of-32": {"quant_config.json": json.dumps(AWQ | {"group_size": 32})},
    "groups-of-64": {"quant_config.json": json.dumps(AWQ | {"group_size": 64})},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny")


def case(line="", **options):
    words = shlex.split(line)
    variables = dict(word.split("=") for word in words if word.startswith("VLLM_"))
    flags = ["--model", "tiny", "--dtype", "float32", "--skip-tokenizer-init"]
    return {"flags": flags + words[len(variables) :], "environment": variables} | options


@pytest.fixture(scope="module")
def built(tiny):
    for name, files in MODELS.items():
        folder = shutil.copytree(tiny, tiny.parent / name)
        for file, text in files.items():
            (folder / file).write_text(text)
    cases = {line: case(line) for line in SHARING + APART} | {
        "reordered": case("""--additional-config '{"b": [2], "a": 1}'"""),
        "later field": case(later="default"),
        "later field, changed": case(later="changed"),
        "later field, opaque": case(later="opaque"),
        "later field, opaque again": case(later="opaque"),
        "later variable": case(later="variable"),
        "later variable, set": case("VLLM_LATER=1", later="variable"),
        "replica": case(replica=1),
        "named": case(model_id="real"),
        "named dummy": case("--load-format dummy", model_id="real"),
        "named dummy, seeded": case("--load-format dummy --seed 7", model_id="real"),
        "touched": case("--model touched", touch="touched/model.safetensors"),
    }
    if not can_speculate():
        del cases[NGRAM]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(script("build_configs.py"), cwd=tiny.parent, **pipes) as process:
        return json.loads(process.communicate(json.dumps(cases))[0])


@pytest.fixture(scope="module")
def identities(built):
    return {name: answer["identity"] for name, answer in built["cases"].items()}


@pytest.fixture(scope="module")
def released(built):
    return built["cases"][""]["released"]


def test_every_setting_of_vllm_is_classified_exactly_once(built):
    """The lists cover all supported versions, so they also have names that this one lacks."""
    declared, classified = built["survey"]["declared"], built["survey"]["classified"]
    assert [name for name in classified if name in declared] == declared
    assert built["survey"]["listed defaults"] == built["survey"]["defaults"]


def test_an_adapter_with_3d_weights_has_keys_of_its_own(built):
    assert built["adapters"] == [[], ["3D"]]


@pytest.mark.parametrize("line", SHARING)
def test_settings_that_leave_kv_alone_keep_the_released_identity(identities, released, line):
    if line == NGRAM and not can_speculate():
        pytest.skip("this version of vLLM cannot speculate on a CPU")
    assert identities[line] == released


@pytest.mark.parametrize("line", APART)
def test_a_setting_that_may_change_kv_gives_an_identity_of_its_own(identities, line):
    assert [other for other in ["", *APART] if identities[other] == identities[line]] == [line]


def test_every_data_parallel_replica_has_the_same_identity(identities, released):
    assert identities["replica"] == released


def test_the_order_of_a_settings_keys_does_not_matter(identities):
    assert identities["reordered"] == identities["""--additional-config '{"a": 1, "b": [2]}'"""]


def test_a_setting_that_is_not_classified_counts_unless_it_has_its_default(identities, released):
    assert identities["later field"] == identities["later variable"] == released
    assert released not in (identities["later field, changed"], identities["later variable, set"])


def test_an_engine_with_a_value_that_cannot_be_compared_shares_with_none(identities):
    assert identities["later field, opaque"] != identities["later field, opaque again"]


def test_dummy_weights_share_nothing_with_the_real_ones_of_the_same_model_id(identities):
    assert len({identities[name] for name in ("named", "named dummy", "named dummy, seeded")}) == 3


def test_weights_that_change_while_the_engine_starts_are_not_shared(identities, released):
    assert identities["touched"] != released


@pytest.fixture(scope="module")
def service():
    with LocalCluster() as cluster, Client(cluster.address) as client:
        cluster.add_group(host_size="4m")
        yield connector_config(leader=cluster.address), client


@pytest.fixture(scope="module")
def engine(tiny, service):
    with Engine(service[0], model=tiny, **LORA) as engine:
        yield engine


def test_a_default_engine_stores_under_the_released_keys_and_format(
    engine, service, tiny, released
):
    tokens, client, salt = prompt("released"), service[1], json.dumps([released, "", ""])
    files = (tiny / "a" / name for name in ("adapter_model.safetensors", "adapter_config.json"))
    digests = " ".join(xxh3_128_hexdigest(file.read_bytes()) for file in files)
    name = json.dumps(["x", xxh3_128_hexdigest(digests.encode())])
    for lora, adapter in ((None, ""), (("x", 1, str(tiny / "a")), name)):
        run(engine, tokens, lora=lora)
        wait_idle(engine)
        found = client.locate(Prompt(tokens, B, salt=salt, adapter=adapter)).result()
        assert found == {"default": 4 * B}
    format = client.state().groups["default"].format
    # The order ends with the kind of processor.
    assert replace(format, order=format.order.rsplit(" ", 2)[0]) == Format(
        model_id=released,
        dtype="float32",
        block_tokens=B,
        shape="4 layers, 2 KV heads of 32",
        order="vLLM LBHNC CPU_ATTN in 1",
        split="tensor 1",
    )


def test_engines_that_apply_an_adapter_to_other_modules_share_nothing(engine, service, tiny):
    tokens, lora = prompt("other modules"), ("x", 1, str(tiny / "a"))
    applied = run(engine, tokens, lora=lora)
    assert run(engine, tokens, lora=lora)["cached"] == 4 * B
    with Engine(service[0], model=tiny, **LORA, lora_target_modules=["o_proj"]) as other:
        cold = run(other, tokens, lora=lora, salt="apart")
        first, second = (run(other, tokens, lora=lora) for _ in range(2))
    assert (same(first, cold), same(second, cold), same(applied, cold)) == (True, True, False)
    assert (first["cached"], second["cached"]) == (0, 4 * B)
