"""Finds the settings of an engine that may change its KV and differ from vLLM's defaults.

These settings become part of the engine's identity. Every field of VllmConfig and every environment
variable that vLLM declares is compared, unless `known_fields` or `known_variables` lists it as
ignored or as hashed elsewhere.
"""

import dataclasses
import json
import os
import secrets
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config.utils import get_field, normalize_value

from kvferry_engine.identity import model_files
from kvferry_engine.logs import log
from kvferry_vllm import known_variables
from kvferry_vllm.known_fields import SECTIONS
from kvferry_vllm.speculation import has_draft_kv


def find_non_default_settings(vllm_config: Any) -> dict[str, str]:
    """Return each non-default setting's value by name, as text that is equal in every process."""
    found = [*_non_default_fields(vllm_config, ""), *_non_default_variables()]
    return {
        name: _describe(name, value)
        for name, value in found
        if not _is_chosen_by_vllm(vllm_config, name, value)
        and (has_draft_kv(vllm_config) or not name.startswith("speculative_config."))
    }


def _non_default_fields(section: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each non-default field of the section at `path`."""
    known = SECTIONS[path]
    for field in dataclasses.fields(section):
        if field.name in known.ignored or field.name in known.hashed_elsewhere:
            continue
        name = f"{path}.{field.name}".lstrip(".")
        value = getattr(section, field.name, None)
        if name in SECTIONS and dataclasses.is_dataclass(value):
            yield from _non_default_fields(value, name)
        elif value != _default_of(get_field(type(section), field.name)):
            yield name, value


def _default_of(field: Any) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def _non_default_variables() -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each non-default environment variable."""
    for name, read in envs.environment_variables.items():
        if name in known_variables.IGNORED or name in known_variables.HASHED_ELSEWHERE:
            continue
        # An unclassified variable has no known default, so it is hashed whenever it is set.
        default = known_variables.HASHED.get(name, dataclasses.MISSING)
        if name in os.environ and read() != default:
            yield name, read()


def _is_chosen_by_vllm(vllm_config: Any, name: str, value: Any) -> bool:
    """Return whether this is the value that vLLM itself fills in when the setting is left alone."""
    model = vllm_config.model_config
    match name:
        case "lora_config.lora_dtype":
            return bool(value == model.dtype)
        case "model_config.revision":
            return bool(value == "main")
        case "load_config.load_format":
            # `compute_identity` tells dummy weights apart by their seed.
            return bool(value == "dummy" or (model.model_weights and value == "runai_streamer"))
        case "parallel_config.worker_cls" | "scheduler_config.scheduler_cls":
            return isinstance(value, str) and value.startswith("vllm.")
        case "diffusion_config.canvas_length":
            return bool(value == getattr(model.hf_config, "canvas_length", None))
        case "attention_config.use_non_causal":
            return vllm_config.diffusion_config is not None
    return False


def _describe(name: str, value: Any) -> str:
    """Return the value as JSON, or random text if it is not plain data and cannot be compared."""
    try:
        plain = normalize_value(value)
    except TypeError:
        log.warning(
            "kvferry cannot compare the value of %s, a %s, with other engines', so this engine"
            " shares no blocks. Give that setting as plain data",
            name,
            type(value).__name__,
        )
        return secrets.token_hex(16)
    return json.dumps([plain, model_files.digest_named_files(plain)])
