"""Computes an engine's identity: a digest of what its KV depends on, besides prompt and layout.

SGLang's own keys name only the tokens, the request's salt and its adapter's id. The identity goes
into every key too, so two engines share pages only if their identities are equal. Any change to
what is digested here makes all stored pages miss.
"""

import json
import os
import secrets
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil
import sglang
from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.server_args import ServerArgs
from xxhash import xxh3_128_hexdigest

from kvferry import Unsupported
from kvferry_engine.identity import model_files, weights
from kvferry_engine.identity.adapters import ADAPTER_CONFIG_FILE
from kvferry_engine.logs import log
from kvferry_sglang import known_settings
from kvferry_sglang.settings import Settings

# With any other load format, the weights may come from elsewhere than the model's folder.
_LOADED_FROM_FOLDER = {
    *("auto", "bitsandbytes", "fastsafetensors", "gguf", "instanttensor", "layered", "mistral"),
    *("pt", "runai_streamer", "safetensors", "sharded_state"),
}
_QUANTIZATION_FILES = "hf_quant_config.json", "quant_config.json", "quantize_config.json"
# SGLang changes one of these settings when it is given new weights.
_CHANGED_BY_NEW_WEIGHTS = {"model_path", "weight_version"}


def is_in_engine() -> bool:
    """Return whether the backend runs in an engine. Outside one, SGLang has no flags to read."""
    return runtime_context.publish_role() is not None


def compute_identity(settings: Settings, storage_model_name: str) -> str:
    """Return a digest of the weights, the model's config, SGLang's version and its settings.

    `storage_model_name` is SGLang's: the served name, any tag of a format, and the KV's data type.
    """
    if not is_in_engine():
        if not settings.model_id:
            raise Unsupported(f'outside an engine, kvferry needs "model_id" in {settings.source}')
        return _digest([settings.model_id, storage_model_name, sglang.__version__])
    model = runtime_context.process_model_config()
    # SGLang writes its --context-length into the config.
    config = model_files.config_as_json(model.hf_config, "context_len")
    served_name = runtime_context.get_serving().served_model_name or ""
    parts = [
        _identify_weights(settings),
        config,
        model.context_len if model_files.depends_on_length(config) else None,
        str(model.dtype),
        model.quantization,
        storage_model_name.removeprefix(served_name),
        # An attention kernel may keep its own order of values within a page.
        runtime_context.get_device().device,
        runtime_context.attention_backends(),
        sglang.__version__,
    ]
    must_match = dict([*_non_default_flags(), *_variables(), *_other_files(settings)])
    if must_match:
        log.info(
            "kvferry shares this engine's pages only with engines that have the same %s",
            ", ".join(sorted(must_match)),
        )
    return _digest([parts, must_match])


def join_identities(by_machine: list[str]) -> str:
    """Return the identity of a whole engine, whose machines may have different files."""
    return by_machine[0] if len(set(by_machine)) == 1 else _digest(by_machine)


def weights_were_updated() -> bool:
    """Return whether SGLang says that it has replaced the weights that it started with."""
    changes = runtime_context.get_context().overrides_log()
    return any(not _CHANGED_BY_NEW_WEIGHTS.isdisjoint(fields) for _, fields in changes)


def _identify_weights(settings: Settings) -> str:
    """Return the user's `model_id`, or else a digest of the weight files."""
    flags = runtime_context.get_model()
    if flags.load_format == "dummy":
        # Dummy weights are never the real ones that a model id names.
        return f"random from {runtime_context.get_device().random_seed} for {settings.model_id}"
    if settings.model_id:
        return settings.model_id
    from_elsewhere = {
        f"--load-format {flags.load_format}": flags.load_format not in _LOADED_FROM_FOLDER,
        "--weight-cache-mode": flags.weight_cache_mode != "off",
        "--checkpoint-engine-wait-weights-before-ready": (
            flags.checkpoint_engine_wait_weights_before_ready
        ),
    }
    if causes := [flag for flag, is_set in from_elsewhere.items() if is_set]:
        raise Unsupported(
            f"kvferry cannot see the weights that an engine with {causes[0]} loads. Name them"
            f' with "model_id" in {settings.source}, and change it whenever they change'
        )
    return _digest_weights(flags.model_path, flags.revision)


def _other_files(settings: Settings) -> Iterator[tuple[str, object]]:
    """Yield a name and a digest for each kind of file that KV depends on, besides the weights."""
    model, speculation = runtime_context.get_model(), runtime_context.get_spec()
    folder = _find_folder(model.model_path, model.revision)
    if files := [folder / name for name in _QUANTIZATION_FILES if (folder / name).is_file()]:
        yield "quantization files", list(map(weights.digest_of, files))
    if model.trust_remote_code and (files := sorted(folder.glob("*.py"))):
        yield "remote code", list(map(weights.digest_of, files))
    draft = speculation.speculative_draft_model_path
    if draft and draft != model.model_path:
        revision = speculation.speculative_draft_model_revision
        config = weights.digest_of(_find_folder(draft, revision) / "config.json")
        named = (draft, revision) if settings.model_id else _digest_weights(draft, revision)
        yield "draft model", [named, config]
    # These adapters' ids are made of a name and a path, so the keys would outlive their weights.
    # Which keys are an adapter's cannot be seen here, so its files go into all of them.
    for adapter in runtime_context.get_lora().lora_paths or ():
        yield f"LoRA adapter {adapter.lora_name}", _digest_adapter(adapter.lora_path)


def _digest_weights(model: str, revision: str | None) -> str:
    folder = _find_folder(model, revision)
    return model_files.identify_weights(model, folder, _started_ns(), Settings.source)


def _digest_adapter(adapter: str) -> str:
    """Return a digest of an adapter's files, or a random one if the engine may have read others."""
    folder = _find_folder(adapter, None, ADAPTER_CONFIG_FILE)
    digest = weights.digest_of(folder, ADAPTER_CONFIG_FILE)
    if digest and not weights.written_since(folder, _started_ns(), ADAPTER_CONFIG_FILE):
        return digest
    log.warning(
        "the files of LoRA adapter %s are missing, or changed while the engine was starting, so"
        " this engine shares no pages. Restart the engine",
        adapter,
    )
    return secrets.token_hex(16)


def _find_folder(model: str, revision: str | None, known_file: str = "config.json") -> Path:
    download_dir = runtime_context.get_model().download_dir
    return model_files.find_folder(model, revision, download_dir, known_file)


def _started_ns() -> int:
    """Return when this rank's process started, which was before it loaded any weights."""
    return int(psutil.Process().create_time() * 1e9)


def _non_default_flags() -> Iterator[tuple[str, object]]:
    """Yield each flag that the user has set and that may change KV, with any file that it names."""
    given, defaults = runtime_context.get_server_args(), ServerArgs(model_path="")
    for name in namespace_of(ServerArgs):
        value = getattr(given, name)
        is_known = _matches(name, known_settings.IGNORED + known_settings.HASHED_ELSEWHERE)
        if not is_known and value != getattr(defaults, name):
            yield f"--{name.replace('_', '-')}", [value, model_files.digest_named_files(value)]


def _variables() -> Iterator[tuple[str, object]]:
    """Yield each of SGLang's environment variables that is set and that may change KV."""
    for name, value in os.environ.items():
        prefix, _, rest = name.partition("_")
        if prefix in ("SGLANG", "SGL") and not _matches(rest, known_settings.IGNORED_VARIABLES):
            yield name, [value, model_files.digest_named_files(value)]


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _digest(value: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=_random_text_for).encode())


def _random_text_for(value: object) -> str:
    """Return random text for a value that is not plain data, and so cannot be compared."""
    log.warning(
        "kvferry cannot compare a setting that is a %s with other engines', so this engine shares"
        " no pages. Give that setting as plain data",
        type(value).__name__,
    )
    return secrets.token_hex(16)
