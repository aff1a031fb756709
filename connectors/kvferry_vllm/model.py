"""What vLLM's configuration says of its KV, and whether that can be served correctly."""

import contextlib
import json
import logging
import platform
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from huggingface_hub import hf_hub_download
from vllm.v1 import kv_cache_interface as specs
from xxhash import xxh3_128_hexdigest

from kvferry import Format, FullAttention, SlidingWindow, Unsupported
from kvferry_vllm import weights
from kvferry_vllm.differences import find_differences
from kvferry_vllm.settings import Settings

log = logging.getLogger("vllm.kvferry")

_FULL = specs.FullAttentionSpec, specs.MLAAttentionSpec
_WITHOUT_DRAFT_KV = "ngram", "ngram_gpu", "suffix"


def check_servable(config: Any, cache: Any, settings: Settings) -> None:
    if reasons := list(dict.fromkeys(_objections(config, cache, settings))):
        raise Unsupported(f"kvferry cannot serve this engine: {'; '.join(reasons)}")


def _objections(config: Any, cache: Any, settings: Settings) -> Iterator[str]:
    parallel, speculative = config.parallel_config, config.speculative_config
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        yield 'a failed load would fail its request, so add "kv_load_failure_policy": "recompute"'
    if (
        parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1
    ):
        yield "pipeline and context parallelism are not supported, so use tensor parallelism"
    if parallel.nnodes > 1 and not settings.leader:
        yield 'a private leader serves one machine, so start a cluster and name its "leader"'
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "each rank would have a scheduler of its own, so do without external_launcher"
    if config.weight_transfer_config:
        yield "vLLM does not say when it has new weights, so do without --weight-transfer-config"
    if speculative and speculative.method not in _WITHOUT_DRAFT_KV:
        yield "a draft model's KV is not the prefix's alone, so speculate by ngram or not at all"
    if config.cache_config.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill leaves KV unwritten, so turn it off"
    if len({group.kv_cache_spec.block_size for group in cache.kv_cache_groups}) != 1:
        yield "its layers have no one block size, so try --disable-hybrid-kv-cache-manager"
    for spec in (s for g in cache.kv_cache_groups for s in specs.iter_layer_specs(g.kv_cache_spec)):
        known = type(spec) in (*_FULL, specs.SlidingWindowSpec) and spec.tokens_per_state == 1
        if not known or getattr(spec, "non_causal", False):
            yield (
                f"it has layers of {type(spec).__name__}, and only causal full and sliding-window"
                " attention are supported, so serve this model without the connector"
            )


def layer_groups(cache: Any) -> list[FullAttention | SlidingWindow]:
    """A window is one token wider than vLLM's, since a whole hit computes its last token again."""
    firsts = (next(iter(specs.iter_layer_specs(g.kv_cache_spec))) for g in cache.kv_cache_groups)
    return [
        FullAttention() if isinstance(spec, _FULL) else SlidingWindow(spec.sliding_window + 1)
        for spec in firsts
    ]


def block_tokens(cache: Any) -> int:
    return int(cache.kv_cache_groups[0].kv_cache_spec.block_size)


def hashes_media(config: Any) -> bool:
    """With both of its own caches off, vLLM names media by a counter."""
    media = config.model_config.multimodal_config
    return bool(
        config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
    )


def identify(config: Any, settings: Settings) -> str:
    """A digest of all that a prompt's KV depends on, beside the format."""
    model = config.model_config
    facts = model.hf_config.to_dict()
    for name in ("_name_or_path", "transformers_version"):
        facts.pop(name, None)
    text = json.dumps(facts, sort_keys=True, default=str)
    by_length = any(f'"{kind}"' in text for kind in ("longrope", "su", "dynamic"))  # of RoPE
    parts: tuple[object, ...] = (
        _name_weights(config, settings.model_id),
        text,
        by_length and model.max_model_len,
        model.quantization,
        model.dtype,
        vllm.__version__,
    )
    # A default engine adds nothing here, so it finds what earlier releases of kvferry stored.
    if differences := find_differences(config) | _other_files(config):
        log.info(
            "kvferry shares this engine's blocks only with engines that have the same %s",
            ", ".join(sorted(differences)),
        )
        parts += (sorted(differences.items()),)
    return xxh3_128_hexdigest(repr(parts).encode())


def _name_weights(config: Any, model_id: str | None) -> str:
    model = config.model_config
    if config.load_config.load_format == "dummy":  # These are never the weights that an id names.
        return f"random from {model.seed}" + (f" for {model_id}" if model_id else "")
    if model_id:
        return model_id
    path = _model_path(config)
    if (digest := weights.digest_of(path)) is None:
        raise Unsupported(
            f'kvferry finds no files of weights for {model.model}: name them with "model_id",'
            " and change that whenever they change"
        )
    # vLLM's instance id is the time at which it made this config, before it loaded the weights.
    # Data parallelism on Ray appends "_dp" and the rank to it.
    if weights.written_since(path, int(config.instance_id.partition("_")[0])):
        log.warning(
            "the weights in %s changed while the engine was starting, so kvferry cannot tell which"
            " it has loaded, and it shares no blocks. Start it again",
            path,
        )
        return secrets.token_hex(16)
    return digest


def _other_files(config: Any) -> dict[str, str]:
    """Digests of the files beside the weights and the config that a setting makes vLLM read."""
    model, folder = config.model_config, _model_path(config)
    files: dict[str, list[Path]] = {}
    if model.trust_remote_code and model.using_transformers_backend():
        files["remote code"] = sorted(folder.glob("*.py"))
    if config.quant_config and not model.model_arch_config.quantization_config:
        names = config.quant_config.get_config_filenames()
        files["quantization files"] = sorted(f for name in names for f in folder.glob(f"*{name}"))
    if named := getattr(model.hf_config, "quantization_config_file", None):
        files["quantization_config_file"] = [Path(named)]
    return {
        name: json.dumps([weights.digest_of(file) for file in each])
        for name, each in files.items()
        if each
    }


def _model_path(config: Any) -> Path:
    """Where the model's files are, in Hugging Face's cache if need be. It may not exist."""
    model = config.model_config
    if not (path := Path(model.model_weights or model.model)).exists():
        with contextlib.suppress(OSError, ValueError):
            where = {"revision": model.revision, "cache_dir": config.load_config.download_dir}
            snapshot = hf_hub_download(model.model, "config.json", local_files_only=True, **where)
            path = Path(snapshot).parent
    return path


def format_of(config: Any, cache: Any, layers: dict[str, Any]) -> Format:
    """All but its model_id."""
    model, dtype = config.model_config, config.cache_config.cache_dtype
    sample, context = next(iter(layers.values())), config.compilation_config.static_forward_context
    backends = sorted({context[name].get_attn_backend().get_name() for name in layers})
    order = [cache.kv_cache_layout, *backends, f"in {len(sample) // cache.num_blocks}"]
    if sample.device.type == "cpu":  # its kernels pack keys to suit the processor
        order += [platform.machine(), "amx" if torch.cpu._is_amx_tile_supported() else "vec"]
    counts = model.get_total_num_hidden_layers(), model.get_total_num_kv_heads()
    return Format(
        dtype=str(model.dtype if dtype == "auto" else dtype).removeprefix("torch."),
        block_tokens=block_tokens(cache),
        shape=f"{counts[0]} layers, {counts[1]} KV heads of {model.get_head_size()}",
        order=f"vLLM {' '.join(order)}",
        split=f"tensor {config.parallel_config.tensor_parallel_size}",
    )
