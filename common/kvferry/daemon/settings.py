"""The base class of every command's settings, and the value types that they share.

A setting is declared once, as a pydantic field. The command line derives a flag, an environment
variable and a TOML key from its name: `host_size` is --host-size and KVFERRY_HOST_SIZE.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from kvferry.errors import KvferryError
from kvferry.types.addresses import HostPort
from kvferry.validation.requests import check_name

# The name of every setting's environment variable starts with this.
PREFIX = "KVFERRY_"
# These settings have no flag, and their values never appear in a message.
SECRETS = {"token"}

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?", re.I)


class StartupError(Exception):
    """A problem that the operator must fix. It is shown as one line, with no traceback."""


@contextmanager
def as_startup_error() -> Iterator[None]:
    """Turn a KvferryError from the body into a StartupError with the same message."""
    try:
        yield
    except KvferryError as error:
        raise StartupError(str(error)) from None


def flag(name: str) -> str:
    """Return the command-line flag of a setting, such as --host-size for `host_size`."""
    return "--" + name.replace("_", "-")


def parse_size(size: object) -> object:
    """Convert text such as "64GiB" to a number of bytes, and leave other types to pydantic.

    `GB` is a power of 1000. `GiB`, `Gi` and a bare `G` are powers of 1024, as in Docker.
    """
    if not isinstance(size, str):
        return size
    match = _SIZE.fullmatch(size.strip())
    if match is None:
        raise ValueError("expected a size such as 64GiB, 64 GB, 1.5T or 512m")
    number, prefix, letter_i, letter_b = match.groups()
    if prefix is None and "." in number:
        raise ValueError("a fraction needs a unit, as in 1.5GiB")
    base = 1000 if letter_b and not letter_i else 1024
    exponent = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * base**exponent)


def format_size(size: float) -> str:
    """Return a number of bytes as text with a binary unit, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def _validate_name(name: str, what: str) -> str:
    """Call `check_name`, and raise the ValueError that pydantic expects of a validator."""
    try:
        return check_name(name, what)
    except KvferryError as error:
        raise ValueError(str(error)) from None


# This annotation lets a choice among lower-case words be typed in any case.
AnyCase = BeforeValidator(lambda word: str(word).lower())
Size = Annotated[int, BeforeValidator(parse_size), Field(ge=0, lt=1 << 62, strict=True)]
Address = Annotated[str, AfterValidator(lambda address: str(HostPort.parse(address)))]
GroupName = Annotated[str, AfterValidator(lambda name: _validate_name(name, "group"))]
DomainName = Annotated[str, AfterValidator(lambda name: _validate_name(name, "sharing domain"))]


class Settings(BaseModel):
    """The base class of a command's settings, which are validated once and then immutable.

    Constructing one uses only the arguments given. It never reads the environment or a file.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )


class DaemonSettings(Settings):
    """The settings that the leader and the worker both have."""

    drain_timeout: float = Field(
        8,
        ge=0,
        description="Seconds to wait after SIGTERM for transfers and offloads to disk to finish.",
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = Field(
        "info", description="One of debug (which logs every transfer), info, warning and error."
    )
    insecure: bool = Field(
        False,
        description="Allow listening beyond loopback without a token or client certificates.",
    )
    supervised: bool = Field(
        False, description="Shut down when standard input closes, as it does when a parent dies."
    )
