"""Finds a Hugging Face model's files, and describes them for an engine's identity."""

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from kvferry import Unsupported
from kvferry_engine.identity import weights
from kvferry_engine.logs import log

# With these kinds of RoPE, the KV depends on the engine's maximum sequence length. The whole
# config is searched for these words, so FP8's "activation_scheme": "dynamic" matches too. That only
# causes misses, and a narrower search would change those models' stored keys.
_LENGTH_DEPENDENT_ROPE = "longrope", "su", "dynamic"


def find_folder(
    model: str, revision: str | None, download_dir: str | None, known_file: str = "config.json"
) -> Path:
    """Return a model's local path, or its folder in Hugging Face's cache. It may not exist."""
    path = Path(model)
    if not path.exists():
        with contextlib.suppress(OSError, ValueError):
            file = hf_hub_download(
                model, known_file, revision=revision, cache_dir=download_dir, local_files_only=True
            )
            path = Path(file).parent
    return path


def identify_weights(model: str, path: Path, engine_started_ns: int, settings_source: str) -> str:
    """Return a digest of the weights in `path`, or a random one if the engine may have read others.

    Raise Unsupported if there are none. `settings_source` is where the user could name them.
    """
    digest = weights.digest_of(path)
    if digest is None:
        raise Unsupported(
            f"kvferry finds no weight files for {model}. Name the weights with"
            f' "model_id" in {settings_source}, and change it whenever they change'
        )
    if weights.written_since(path, engine_started_ns):
        log.warning(
            "the weights in %s changed while the engine was starting, so kvferry cannot tell which"
            " it has loaded, and it shares no blocks. Restart the engine",
            path,
        )
        return secrets.token_hex(16)
    return digest


def config_as_json(hf_config: Any, *left_out: str) -> str:
    """Return a transformers config as JSON, without `left_out` and where it was loaded from."""
    values = hf_config.to_dict()
    for irrelevant in ("_name_or_path", "transformers_version", *left_out):
        values.pop(irrelevant, None)
    return json.dumps(values, sort_keys=True, default=str)


def depends_on_length(config_json: str) -> bool:
    """Return whether a model's KV may depend on the engine's maximum sequence length."""
    return any(f'"{kind}"' in config_json for kind in _LENGTH_DEPENDENT_ROPE)


def digest_named_files(value: object) -> list[str | None]:
    """Return digests of the files that a setting's value names, whose contents affect KV too."""
    if isinstance(value, tuple | list):
        return [digest for item in value for digest in digest_named_files(item)]
    # Path.is_file would raise for text that is too long to be a file's name.
    is_file = isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113
    return [weights.digest_of(Path(str(value)))] if is_file else []
