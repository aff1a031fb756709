"""What `kv_connector_extra_config` can say."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvferry import Client, InvalidRequest, Tls

_PRIVATE = {"host_size", "disk_size", "disk_dir"}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())

    leader: str | None = None  # by default, the engine starts a private one
    group: str = "default"
    model_id: str | None = Field(None, min_length=1)
    handoff_timeout: float = Field(60, gt=0, le=3600)
    token_file: Path | None = None
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_server_name: str | None = None
    host_size: str = "4GiB"
    disk_size: str | None = None
    disk_dir: Path | None = None

    @classmethod
    def read(cls, extra_config: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(extra_config)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            known = ", ".join(cls.model_fields)
            raise InvalidRequest(
                f"kv_connector_extra_config: {'; '.join(faults)}. It takes {known}"
            ) from None

    @model_validator(mode="after")
    def _sizes_are_for_private_workers(self) -> Self:
        if self.leader and (given := _PRIVATE & self.model_fields_set):
            raise ValueError(f"with a leader, give {', '.join(sorted(given))} to its workers")
        return self

    def connect(self, private: tuple[str, str] | None) -> Client:
        """`private` is the address and the token of the engine's own leader."""
        if private:
            return Client(private[0], token=private[1])
        assert self.leader is not None
        token = os.environ.get("KVFERRY_TOKEN", "")
        if self.token_file:
            token = self.token_file.read_text("utf-8-sig")
        ca, cert, key, name = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        secure = any((self.tls, ca, cert, key, name))
        tls = Tls(ca=ca, cert=cert, key=key, server_name=name) if secure else None
        return Client(self.leader, token=token.strip() or None, tls=tls)
