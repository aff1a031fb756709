"""Computes an engine's identity: a digest of what its KV depends on, besides prompt and format.

The identity goes into every key, so two engines share blocks only if their identities are equal.
Any change to what is digested here makes all stored blocks miss.
"""

import json
from pathlib import Path
from typing import Any

import vllm
from xxhash import xxh3_128_hexdigest

from kvferry_engine.identity import model_files, weights
from kvferry_engine.logs import log
from kvferry_vllm.keys import with_lookahead
from kvferry_vllm.non_default_settings import find_non_default_settings
from kvferry_vllm.settings import Settings
from kvferry_vllm.speculation import has_draft_kv


def compute_identity(vllm_config: Any, settings: Settings) -> str:
    """Return a digest of the weights, the model's config, vLLM's version and its settings."""
    model = vllm_config.model_config
    hf_config_json = model_files.config_as_json(model.hf_config)
    depends_on_length = model_files.depends_on_length(hf_config_json)
    parts: tuple[object, ...] = (
        _identify_weights(vllm_config, model, settings.model_id),
        hf_config_json,
        model.max_model_len if depends_on_length else False,
        model.quantization,
        model.dtype,
        vllm.__version__,
    )
    non_default = find_non_default_settings(vllm_config) | _digest_extra_files(vllm_config)
    if has_draft_kv(vllm_config):
        non_default["draft model"] = _identify_draft_model(vllm_config, settings)
    # A default engine adds nothing here, so it finds what earlier releases of kvferry stored.
    if non_default:
        parts += (sorted(non_default.items()),)
    if must_match := [*non_default, *(["max_model_len"] if depends_on_length else [])]:
        log.info(
            "kvferry shares this engine's blocks only with engines that have the same %s",
            ", ".join(sorted(must_match)),
        )
    digest = xxh3_128_hexdigest(repr(parts).encode())
    return with_lookahead(digest, vllm_config.num_prefill_lookahead_tokens)


def _identify_draft_model(vllm_config: Any, settings: Settings) -> str:
    """Describe the draft model, whose KV lies in the same blocks as the target model's."""
    draft = vllm_config.speculative_config.draft_model_config
    # The layers for multi-token prediction are usually in the target model's own files.
    has_own_files = draft.model != vllm_config.model_config.model
    draft_weights = (
        _identify_weights(vllm_config, draft, settings.model_id) if has_own_files else ""
    )
    return repr(
        (
            draft_weights,
            model_files.config_as_json(draft.hf_config),
            draft.quantization,
            draft.dtype,
        )
    )


def _identify_weights(vllm_config: Any, model: Any, model_id: str | None) -> str:
    """Return the user's `model_id`, or else a digest of the weight files of `model`."""
    if vllm_config.load_config.load_format == "dummy":
        # Dummy weights are never the real ones that a model id names.
        return f"random from {model.seed}" + (f" for {model_id}" if model_id else "")
    if model_id:
        return model_id
    # vLLM's instance id is the time at which it made this config, before it loaded the weights.
    # Data parallelism on Ray appends "_dp" and the rank to it.
    engine_started_ns = int(vllm_config.instance_id.partition("_")[0])
    path = _model_path(vllm_config, model)
    return model_files.identify_weights(model.model, path, engine_started_ns, Settings.source)


def _digest_extra_files(vllm_config: Any) -> dict[str, str]:
    """Return digests of the other files that a setting makes vLLM read, by the kind of file."""
    model = vllm_config.model_config
    folder = _model_path(vllm_config, model)
    files_by_kind: dict[str, list[Path]] = {}
    if model.trust_remote_code and model.using_transformers_backend():
        files_by_kind["remote code"] = sorted(folder.glob("*.py"))
    if vllm_config.quant_config and not model.model_arch_config.quantization_config:
        names = vllm_config.quant_config.get_config_filenames()
        files = (file for name in names for file in folder.glob(f"*{name}"))
        files_by_kind["quantization files"] = sorted(files)
    if config_file := getattr(model.hf_config, "quantization_config_file", None):
        files_by_kind["quantization_config_file"] = [Path(config_file)]
    return {
        kind: json.dumps([weights.digest_of(file) for file in files])
        for kind, files in files_by_kind.items()
        if files
    }


def _model_path(vllm_config: Any, model: Any) -> Path:
    """Return the model's local path, or its folder in Hugging Face's cache. It may not exist."""
    name, download_dir = model.model_weights or model.model, vllm_config.load_config.download_dir
    return model_files.find_folder(name, model.revision, download_dir)
