"""A host and a port, read as people type them."""

import re
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]*)):(\d{1,5})", re.I | re.A)


class HostPort(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, address: str) -> "HostPort":
        match = _ADDRESS.fullmatch(address.strip())
        if match is None or int(match[3]) > 65535:
            raise ValueError("expected HOST:PORT, such as 127.0.0.1:7420 or [::1]:7420")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def on_every_interface(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
