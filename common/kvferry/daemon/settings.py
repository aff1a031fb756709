"""The kinds of value that settings take, read as people type them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from kvferry.errors import KvferryError
from kvferry.types.addresses import HostPort
from kvferry.validation.requests import check_name

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?", re.I)


class StartupError(Exception):
    """Something the operator must put right. It is shown as one line, with no traceback."""


@contextmanager
def refusals_stop_startup() -> Iterator[None]:
    try:
        yield
    except KvferryError as error:
        raise StartupError(str(error)) from None


def parse_size(size: object) -> object:
    """`GB` is a power of 1000. `GiB`, `Gi` and a bare `G` are powers of 1024, as in Docker."""
    if not isinstance(size, str):
        return size
    if (match := _SIZE.fullmatch(size.strip())) is None:
        raise ValueError("expected a size such as 64GiB, 64 GB, 1.5T or 512m")
    number, prefix, binary, suffix = match.groups()
    if prefix is None and "." in number:
        raise ValueError("a fraction needs a unit, as in 1.5GiB")
    base = 1000 if suffix and not binary else 1024
    return int(Decimal(number) * base ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def _name_of(what: str, name: str) -> str:
    try:
        return check_name(name, what)
    except KvferryError as error:
        raise ValueError(str(error)) from None


AnyCase = BeforeValidator(lambda word: str(word).lower())
Size = Annotated[int, BeforeValidator(parse_size), Field(ge=0, lt=1 << 62, strict=True)]
Address = Annotated[str, AfterValidator(lambda address: str(HostPort.parse(address)))]
GroupName = Annotated[str, AfterValidator(lambda name: _name_of("group", name))]
DomainName = Annotated[str, AfterValidator(lambda name: _name_of("sharing domain", name))]


class Settings(BaseModel):
    """Each field is a flag, a KVFERRY_* variable and a key of the TOML file."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )


class DaemonSettings(Settings):
    drain_timeout: float = Field(
        8, ge=0, description="Seconds after SIGTERM for open transfers and the cache's disk writes."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = Field(
        "info", description="debug (a line for each transfer), info, warning or error."
    )
    insecure: bool = Field(
        False, description="Listen beyond loopback with no token and no client certificates."
    )
    supervised: bool = Field(False, description="Shut down when standard input closes.")
