import json

import pytest

from kvferry.daemon.settings import StartupError
from kvferry_worker.model.shape import read_model
from tests.vllm.model_configs import without


def config(family, layers, heads, hidden, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return {"model_type": family, "torch_dtype": "bfloat16"} | sizes | more


LLAMA_8B = config("llama", 32, 32, 4096, num_key_value_heads=8)
LLAMA_70B = config("llama", 80, 64, 8192, num_key_value_heads=8)
QWEN3 = config("qwen3", 28, 16, 1024, num_key_value_heads=8, head_dim=128)
MISTRAL = config("mistral", 32, 32, 4096, num_key_value_heads=8, head_dim=None)
DEEPSEEK = config(
    "deepseek_v3", 61, 128, 7168, num_key_value_heads=128, kv_lora_rank=512, qk_rope_head_dim=64
)
FALCON_7B = config("falcon", 32, 71, 4544, multi_query=True, num_kv_heads=71)
FALCON_40B = config(
    "falcon", 60, 128, 8192, multi_query=True, num_kv_heads=8, new_decoder_architecture=True
)
GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
NESTED = {"dtype": "float32", "text_config": without(QWEN3, "torch_dtype"), "vision_config": GPT2}

INDEXER = {"sparse_index_dim": 128, "sparse_attention_freq": [0] * 3 + [1] * 57}
M3_DENSE = config("minimax_m3_text", 60, 64, 6144, num_key_value_heads=4, head_dim=128)
M3 = M3_DENSE | {"sparse_attention_config": INDEXER}
M3_REWRITTEN = M3_DENSE | {
    "index_head_dim": 128,
    "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57,
}
LONGCAT = without(DEEPSEEK, "num_hidden_layers") | {"model_type": "longcat_flash", "num_layers": 28}


@pytest.fixture
def read(tmp_path):
    def read(document, ranks=1, block_tokens=16, dtype="auto"):
        (tmp_path / "config.json").write_text(json.dumps(document))
        return read_model(tmp_path, ranks, block_tokens, dtype)

    return read


@pytest.mark.parametrize(
    ("document", "options", "block_bytes", "segments"),
    [
        (LLAMA_8B, {}, 2 << 20, 64),
        (LLAMA_8B, {"dtype": "fp8", "block_tokens": 64}, 4 << 20, 64),
        (LLAMA_70B, {"ranks": 8}, 640 << 10, 160),
        (LLAMA_70B, {"ranks": 16}, 640 << 10, 160),
        (without(LLAMA_8B, "num_key_value_heads"), {}, 8 << 20, 64),
        (QWEN3, {}, 28 * 2 * 8 * 128 * 16 * 2, 56),
        (MISTRAL, {"ranks": 2}, 1 << 20, 64),
        (DEEPSEEK, {"ranks": 8}, 61 * 576 * 16 * 2, 61),
        (FALCON_7B, {}, 32 * 2 * 64 * 16 * 2, 64),
        (FALCON_40B, {}, 60 * 2 * 8 * 64 * 16 * 2, 120),
        (GPT2, {"dtype": "float32"}, 12 * 2 * 768 * 16 * 4, 24),
        (NESTED, {}, 28 * 2 * 8 * 128 * 16 * 4, 56),
        ({"model_type": "minimax_m3_vl", "text_config": M3}, {}, 2_199_552, 1),
        (M3_REWRITTEN, {}, 2_199_552, 1),
        (M3, {"ranks": 4}, (60 * 2 + 57) * 128 * 16 * 2, 1),
        (
            M3_DENSE | {"sparse_attention_config": {"sparse_attention_freq": [0]}},
            {},
            1_966_080,
            120,
        ),
        (LONGCAT, {}, 56 * 576 * 16 * 2, 56),
        ({"dtype": "float16", "text_config": LLAMA_8B | {"dtype": "float32"}}, {}, 2 << 20, 64),
        (without(QWEN3, "num_key_value_heads") | {"num_attention_groups": 1}, {}, 56 << 12, 56),
    ],
)
def test_a_block_is_sized_from_the_config(read, document, options, block_bytes, segments):
    shape = read(document, **options)
    assert (shape.block_bytes, shape.segments) == (block_bytes, segments)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (without(QWEN3, "head_dim"), "head_dim is left to a default"),
        (without(MISTRAL, "num_key_value_heads"), "num_key_value_heads is left"),
        (without(DEEPSEEK, "kv_lora_rank"), "kv_lora_rank is left"),
        (without(FALCON_7B, "multi_query"), "multi_query is left"),
        ({"text_config": {"model_type": "llama"}}, "num_hidden_layers is left"),
        (
            {"model_type": "gemma3", "text_config": without(LLAMA_8B, "model_type")},
            "head_dim is left",
        ),
        (LLAMA_8B | {"num_key_value_heads_per_layer": [4, 2]}, "unequal layers"),
        (GPT2, "give --dtype"),
        (LLAMA_8B | {"torch_dtype": "int3"}, "int3"),
        (LLAMA_8B | {"mamba_d_state": 16}, "mamba_d_state means that the model has recurrent"),
        (QWEN3 | {"layer_types": ["full_attention", "linear_attention"]}, "recurrent"),
        (DEEPSEEK | {"index_head_dim": 128}, "index_head_dim"),
        (LLAMA_8B | {"num_key_value_heads": [8, 4]}, "one positive whole number"),
        (LLAMA_8B | {"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ([], "JSON object"),
        (
            QWEN3 | {"sparse_attention_config": INDEXER},
            "config.sparse_index_dim means that the model has an indexer",
        ),
        ({"text_config": QWEN3, "a": {"b": [{"indexer_head_dim": 64}]}}, "a.b.0.indexer_head_dim"),
        (M3_DENSE, "sparse_attention_config is left"),
        (
            M3_REWRITTEN | {"layer_types": ["linear_attention"] * 60},
            "layer_types means that the model has unknown",
        ),
        (M3 | {"torch_dtype": "fp8"}, "indexer's cache its own dtype"),
        (
            M3 | {"sparse_attention_config": INDEXER | {"sparse_disable_index_value": [0] * 60}},
            "sparse_attention_config means that the model has an indexer",
        ),
        (
            DEEPSEEK | {"model_type": "deepseek_v41"},
            "deepseek_v41 means that the model has an indexer",
        ),
        (DEEPSEEK | {"model_type": "deepseek_v32"}, "index_head_dim is left"),
        (
            QWEN3 | {"per_layer_config": {"05": {"head_dim": 512}}},
            "05.head_dim means that the model has unequal",
        ),
        (QWEN3 | {"per_layer_config": {"05": {"skip": ["attention"]}}}, "skipped"),
        (LLAMA_8B | {"num_attention_heads_per_layer": [32, 64]}, "unequal layers"),
        (
            QWEN3 | {"swa_num_key_value_heads": 4},
            "swa_num_key_value_heads means that the model has unequal",
        ),
        (QWEN3 | {"model_type": "gemma4_text"}, "global_head_dim is left"),
        (
            QWEN3 | {"attn_type_list": [1, 0] * 14},
            "attn_type_list means that the model has recurrent",
        ),
        (QWEN3 | {"layer_group_size": 4}, "layer_group_size means that the model has recurrent"),
        (
            QWEN3 | {"gated_delta_net": {"enable": True}},
            "gated_delta_net means that the model has recurrent",
        ),
        (QWEN3 | {"mamba_d_state": 128, "layer_types": ["attention"] * 28}, "recurrent"),
        (QWEN3 | {"indexer_config": {"model_type": "x", "index_head_dim": 128}}, "indexer"),
        (QWEN3 | {"ssm_config": {"model_type": "mamba2", "state_size": 128}}, "recurrent"),
        (
            QWEN3 | {"attention_config": {"kv_lora_rank": 512}},
            "kv_lora_rank means that the model has latent",
        ),
        (QWEN3 | {"compression_config": {"kv_cache_scheme": {"num_bits": 8}}}, "--dtype"),
        (QWEN3 | {"model_type": "falcon_h1", "layer_types": ["attention"] * 28}, "recurrent"),
        (QWEN3 | {"cross_attention_layers": [0]}, "cross-attention"),
        (
            QWEN3 | {"total_ut_steps": 4},
            "total_ut_steps means that the model has layers that run more than once",
        ),
        (QWEN3 | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "as --dtype"),
    ],
)
def test_what_cannot_be_worked_out_is_refused_by_name(read, document, cause):
    with pytest.raises(StartupError, match=cause):
        read(document)


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_type_list": [1] * 28},
        {"full_attention_interval": 1, "total_ut_steps": 1},
        {"swa_head_dim": 128, "num_global_key_value_heads": 8, "global_head_dim": None},
        {"num_key_value_heads_per_layer": [8] * 28, "num_key_value_heads": [8] * 28},
        {"num_attention_heads_per_layer": [16, 32] * 14},
        {"per_layer_config": {"01": {"num_attention_heads": 32, "head_dim": 128}}},
        {"use_mla": False, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 64},
        {"use_indexer": False, "indexer_head_dim": 128},
        {"sparse_attention_config": INDEXER | {"use_sparse_attention": False}},
        {"gated_delta_net": {"enable": False, "head_dim": 64}},
        {"linear_attn_config": {"kda_layers": []}, "compress_ratios": [0] * 28},
        {"vision_config": {"head_dim": 72, "indexer_dim": 8}, "audio_config": {"ssm_size": 4}},
        {"depth_decoder_config": GPT2 | {"add_cross_attention": True}},
        {"quantization_config": {"kv_cache_scheme": None, "modules": {"indexer": "fp8"}}},
    ],
)
def test_a_key_whose_value_leaves_the_cache_alone_changes_nothing(read, keys):
    assert read(QWEN3 | keys) == read({"text_config": QWEN3 | keys}) == read(QWEN3)


def test_a_hybrid_family_whose_layers_are_all_attention_is_read(read):
    keys = {"mamba_d_state": 128, "layer_types": ["attention"] * 28}
    assert read(QWEN3 | keys | {"model_type": "granitemoehybrid"}) == read(QWEN3)


def test_the_shape_is_worded_as_disk_pools_have_recorded_it(read):
    assert read(LLAMA_8B).format.shape == "32 layers, 8 KV heads of 128"
    assert read(DEEPSEEK).format.shape == "61 layers, a latent of 576"


def test_heads_must_split_evenly(read):
    with pytest.raises(StartupError, match="8 KV heads cannot be split evenly over 3 ranks"):
        read(LLAMA_8B, ranks=3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(LLAMA_8B | {"note": "café"}, indent=2, ensure_ascii=False)
    (file := tmp_path / "my model.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert read_model(file, 1, 16, "auto").block_bytes == 2 << 20
