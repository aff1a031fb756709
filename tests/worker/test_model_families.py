"""The sizes of models whose layers differ. tests/vllm/test_sizes.py checks them against vLLM."""

import pytest

from kvferry.daemon.settings import StartupError
from kvferry_worker.model.layer_groups import LayerGroup
from kvferry_worker.model.shape import read_model
from tests.vllm import model_configs as configs
from tests.vllm.model_configs import VARIANTS, without

QWEN3_NEXT, QWEN3_5 = configs.qwen3_next(), configs.qwen3_5()
V32, V4, GLM = configs.deepseek_v32(), configs.deepseek_v4(), configs.glm_5()
GEMMA, GEMMA_SHARED = configs.gemma_4(), configs.gemma_4_shared()
KIMI, NEMOTRON = configs.kimi_k3(), configs.nemotron_h()
KIMI_TEXT = KIMI["text_config"]


@pytest.fixture
def read(tmp_path):
    def read(config, ranks=1, block_tokens=None, dtype="auto"):
        return read_model(configs.write_config(tmp_path, config), ranks, block_tokens, dtype)

    return read


@pytest.mark.parametrize(
    ("config", "flags", "block_tokens", "block_bytes", "groups"),
    [
        (QWEN3_NEXT, (1,), 576, 14_155_776, 4),
        (QWEN3_NEXT, (4,), 320, 3_932_160, 4),
        (QWEN3_NEXT, (1, 16, "fp8"), 1088, 13_369_344, 4),
        (QWEN3_NEXT, (1, 2048), 2048, 48 << 20, 4),
        (VARIANTS["Qwen3-Next saved in float32"], (1,), 576, 2_359_296, 4),
        (QWEN3_5, (1,), 576, 18_874_368, 4),
        (without(QWEN3_5, "mamba_ssm_dtype"), (1,), 320, 10_485_760, 4),
        (KIMI, (8,), 768, 21_233_664, 4),
        (KIMI, (1, 16, "fp8"), 11_392, 24 * 6_561_792, 4),
        (NEMOTRON, (2,), 1088, 8_912_896, 7),
        (NEMOTRON, (1, 16), 1040, 17_039_360, 7),
        (NEMOTRON, (1, None, "float32"), 576, 18_874_368, 7),
        (NEMOTRON | {"n_groups": 1}, (4,), 1088, 4_456_448, 7),
        (GEMMA, (1,), 128, 10 << 20, 6),
        (GEMMA, (8, 16), 16, 327_680, 6),
        (GEMMA_SHARED, (2,), 64, 393_216, 5),
        (V32, (8,), 64, 5_012_736, 1),
        (V32, (1, 16), 64, 5_012_736, 1),
        (GLM, (8, None, "fp8"), 64, 3_933_696, 1),
        (VARIANTS["GLM-5 with a pattern of indexers"], (1,), 64, 4 * 73_728 + 8448, 1),
        (VARIANTS["GLM-5 with periodic indexers"], (1,), 64, 14 * 73_728 + 5 * 8448, 1),
        (V4, (4,), 256, 1_002_240, 5),
        (V4, (2, 512), 512, 2_021_760, 5),
        (configs.deepseek_v4(4), (1, None, "bfloat16"), 256, 76_288, 7),
    ],
)
def test_a_block_is_that_of_vllm(read, config, flags, block_tokens, block_bytes, groups):
    shape = read(config, *flags)
    assert (shape.format.block_tokens, shape.block_bytes) == (block_tokens, block_bytes)
    assert len(shape.layer_groups) == groups
    assert shape.block_bytes % shape.segments == 0


@pytest.mark.parametrize(
    ("config", "token_bytes", "state_bytes"),
    [
        (QWEN3_NEXT, 12 * 2 * 2 * 256 * 2, 3 * 14_155_776),
        (GEMMA, 10 * 2 * 4 * 512 * 2, 50 * 1024 * 2 * 16 * 256 * 2),
        (V32, 61 * (576 * 2 + 132), 0),
        (V4, 1_002_240 // 256, (2 + 2 + 2 + 16) * 1_002_240),
    ],
)
def test_a_prefix_takes_bytes_for_each_token_and_for_its_state(
    read, config, token_bytes, state_bytes
):
    shape = read(config)
    assert (shape.token_bytes, shape.state_bytes) == (token_bytes, state_bytes)


def test_the_layers_of_a_common_kind_are_spread_evenly_over_its_groups(read):
    recurrent = LayerGroup("recurrent state", 23, 768, 0, 23 * 884_736)
    full = LayerGroup("full attention", 24, 768, 0, 24 * 884_736)
    assert read(KIMI, 8).layer_groups == (recurrent, recurrent, recurrent, full)


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (QWEN3_5, "8 layers, 4 KV heads of 256; 24 layers, a state of 2146304 bytes on each rank"),
        (GEMMA, "10 layers, 4 KV heads of 512; 50 layers, 16 KV heads of 256, a window of 1024"),
        (GLM, "78 layers, a latent of 576; 78 indexes of 128"),
        (
            V4,
            "43 layers, a latent of 512, a window of 128; 21 compressed by 4, an index of 128;"
            " 20 compressed by 128",
        ),
    ],
)
def test_the_shape_is_worded_as_disk_pools_record_it(read, config, text):
    assert read(config).format.shape == text


def test_the_format_names_the_packed_dtype(read):
    assert read(V4).format.dtype == read(V32, dtype="fp8").format.dtype == "fp8_ds_mla"


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (
            QWEN3_NEXT | {"full_attention_interval": 1, "layer_types": ["full_attention"] * 48},
            "48 layers, 2 KV heads of 256",
        ),
        (configs.nemotron_h("***"), "3 layers, 8 KV heads of 128"),
        (
            GEMMA | {"global_head_dim": 256, "num_global_key_value_heads": 16},
            "60 layers, 16 KV heads of 256",
        ),
    ],
)
def test_a_model_of_these_families_with_equal_layers_keeps_its_format(read, config, text):
    shape = read(config)
    assert (shape.format.shape, shape.format.block_tokens) == (text, 16)
    assert shape.segments == 2 * shape.layers


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN3_5 | {"layer_types": ["hyena"] * 32}, r"layer_types .* unknown layers \('hyena'\)"),
        (
            QWEN3_5 | {"layer_types": ["linear_attention"] * 3},
            "lists 3 layers, but the model has 32",
        ),
        (QWEN3_5 | {"layer_types": ["linear_attention"] * 32}, "no layer of attention"),
        (QWEN3_5 | {"mamba_ssm_dtype": "int8"}, "mamba_ssm_dtype .* 'int8'"),
        (QWEN3_5 | {"index_head_dim": 128}, "index_head_dim means that the model has an indexer"),
        (QWEN3_5 | {"swa_head_dim": 64}, "swa_head_dim means that the model has unequal"),
        (without(QWEN3_5, "linear_key_head_dim"), "linear_key_head_dim is left to a default"),
        (without(QWEN3_NEXT, "full_attention_interval"), "layer_types is left to a default"),
        (QWEN3_NEXT | {"num_hidden_layers": 1 << 30}, "num_hidden_layers must be at most"),
        (QWEN3_NEXT | {"linear_key_head_dim": 1 << 30}, "would need blocks of"),
        (QWEN3_NEXT | {"quantization_config": {"kv_cache_quant_algo": "FP8"}}, "as --dtype"),
        (configs.nemotron_h("M*X"), r"hybrid_override_pattern .* unknown layers \('X'\)"),
        (NEMOTRON | {"block_configs": [{"a": 1}]}, "block_configs means"),
        (NEMOTRON | {"sliding_window": 128}, "sliding_window means"),
        (KIMI_TEXT | {"dsa_config": {"dsa_layers": [4]}}, "dsa_config means"),
        (KIMI_TEXT | {"linear_attn_config": {"kda_layers": [1]}}, "linear_attn_config.head_dim is"),
        (GEMMA | {"layer_types": ["chunked_attention"] * 60}, "'chunked_attention'"),
        (GEMMA | {"num_kv_shared_layers": 60}, "leaves no layer of full attention"),
        (GEMMA | {"per_layer_config": {"05": {"skip": ["attention"]}}}, "per_layer_config.05.skip"),
        (GEMMA | {"per_layer_config": {"05": {"head_dim": 512}}}, "unequal layers of one kind"),
        (GEMMA | {"per_layer_config": {"60": {}}}, "'60', which is not a layer's index"),
        (GLM | {"indexer_types": ["pooled"] * 78}, "indexer_types .*'pooled'"),
        (GLM | {"layer_types": ["linear_attention"] * 78}, "'linear_attention'"),
        (V4 | {"compress_ratios": [4, 16] * 22}, r"compress_ratios .* unknown layers \(16\)"),
        (V4 | {"compress_rates": {"heavily_compressed_attention": 64}}, "unknown ratio 64"),
        (V4 | {"compress_ratios": [128] * 43}, "must have a layer that is compressed by 4"),
        (V4 | {"head_dim": 256}, "latent of 512, and the model's is 256"),
    ],
)
def test_what_is_unknown_or_missing_is_refused_by_name(read, config, cause):
    with pytest.raises(StartupError, match=cause):
        read(config)


@pytest.mark.parametrize(
    ("config", "ranks", "cause"),
    [
        (QWEN3_NEXT, 32, "linear_num_key_heads is 16, which cannot be split evenly over 32"),
        (NEMOTRON, 16, "n_groups is 8, which cannot be split evenly over 16"),
        (GEMMA, 3, "16 KV heads cannot be split evenly over 3"),
    ],
)
def test_heads_must_split_evenly(read, config, ranks, cause):
    with pytest.raises(StartupError, match=cause):
        read(config, ranks)
