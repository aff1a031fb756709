"""Names LoRA adapters for keys, though vLLM may read one's files again at any time, unannounced."""

import contextlib
import json
import secrets
import time
from pathlib import Path
from typing import Any

from kvferry_vllm import weights

_MOST_ADAPTERS = 4096
_CONFIG = "adapter_config.json"


class Adapters:
    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._seen: dict[int, tuple[object, str | None]] = {}  # by vLLM's number for it

    def name(self, lora: Any) -> str | None:
        """None once it has changed, since vLLM may then hold either version."""
        path, changes = Path(lora.lora_path).expanduser(), []
        with contextlib.suppress(OSError):
            changes = [file.stat().st_ctime_ns for file in weights.files_of(path, _CONFIG)]
        version = lora.lora_name, path, changes
        if lora.lora_int_id not in self._seen:
            if len(self._seen) >= _MOST_ADAPTERS:
                del self._seen[next(iter(self._seen))]
            # Only files that are older than the engine are surely those that it has read.
            old = changes and max(changes) < self._started_ns
            content = weights.digest_of(path, _CONFIG) if old else secrets.token_hex(16)
            self._seen[lora.lora_int_id] = version, json.dumps([lora.lora_name, content])
        elif self._seen[lora.lora_int_id][0] != version:
            self._seen[lora.lora_int_id] = None, None
        return self._seen[lora.lora_int_id][1]
