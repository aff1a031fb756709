"""The settings in SGLang's `--hicache-storage-backend-extra-config`. This imports no SGLang."""

from typing import Any, Self

from pydantic import Field, field_validator

from kvferry_engine.settings import EngineSettings

# SGLang reads these keys itself, and leaves them among the backend's.
_SGLANGS_KEYS = {"backend_name", "module_path", "class_name", "allocator", "interface_v1"}


class Settings(EngineSettings):
    """The settings of every connector, and those that only the SGLang backend has."""

    source = "--hicache-storage-backend-extra-config"

    # The seconds that one of SGLang's calls may take.
    timeout: float = Field(5, gt=0, le=3600)

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        return super().read({key: values[key] for key in values if key not in _SGLANGS_KEYS})

    @field_validator("send_tokens")
    @classmethod
    def _refuse_tokens(cls, send_tokens: bool) -> bool:
        if send_tokens:
            raise ValueError("SGLang gives a storage backend no tokens, so leave this out")
        return send_tokens
