"""Makes a command of a function that takes settings: each field is declared once, and is then a
flag, a KVFERRY_* variable and a key of the TOML file, in that order of precedence."""

import inspect
import os
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from kvferry.daemon.logs import printable
from kvferry.daemon.settings import Settings, StartupError
from kvferry.daemon.text import read_text
from kvferry_cli.commands import COMMANDS, find_command

PREFIX = "KVFERRY_"
SECRETS = {"token"}  # never on a command line or in a message
ONLY_A_FLAG = object()  # marks a field whose variable, set for another command, could do harm


class _Given(NamedTuple):
    value: object
    where: str


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_command(app: typer.Typer, name: str, run: Callable[..., None]) -> None:
    """`run` takes the settings, and after them any positional arguments."""
    _, *arguments = inspect.signature(run).parameters.values()
    model, fields = settings_of(run)
    only_flags = {key for key, field in fields.items() if ONLY_A_FLAG in field.metadata}

    def command(config: str | None, **flags: Any) -> None:
        positional = [flags.pop(argument.name) for argument in arguments]
        config = config or os.environ.get(f"{PREFIX}CONFIG")
        given = dict(_from_file(Path(config), name)) if config else {}
        given |= _from_environment(fields)
        given = {key: value for key, value in given.items() if key not in only_flags}
        given |= {
            key: _Given(value, flag(key)) for key, value in flags.items() if value is not None
        }
        run(_validate(model, {key: given[key] for key in fields if key in given}), *positional)

    config_file = FieldInfo(
        annotation=Path, default=None, description="A TOML file with any of these settings."
    )
    flags = {key: field for key, field in fields.items() if key not in SECRETS}
    options = [_option(key, field) for key, field in (flags | {"config": config_file}).items()]
    command.__signature__ = inspect.Signature([*arguments, *options])  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in [*arguments, *options]}
    app.command(name, help=inspect.getdoc(run))(command)


def settings_of(run: Callable[..., None]) -> tuple[type[Settings], dict[str, FieldInfo]]:
    model: type[Settings] = get_type_hints(run)["settings"]
    return model, {field.alias or key: field for key, field in model.model_fields.items()}


def _is_known(key: str) -> bool:
    """One file may serve all commands, so a key is unknown only if none of them has it."""
    return key in COMMANDS or any(key in settings_of(find_command(name))[1] for name in COMMANDS)


def _option(key: str, field: FieldInfo) -> inspect.Parameter:
    """Typer only collects text; what it means is for the settings to say."""
    switch = field.annotation is bool
    default = f" Default: {field.default}." if field.default else ""
    option = typer.Option(
        None,
        flag(key),
        help=f"{field.description}{default}",
        show_default=False,
        metavar="" if switch else _kind_of_value(key, field),
        rich_help_panel="Access" if key.startswith(("tls", "token", "insecure")) else None,
    )
    annotation = bool | None if switch else str | None
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )


def _kind_of_value(key: str, field: FieldInfo) -> str:
    if key.endswith(("_size", "_bytes")):
        return "SIZE"
    if key.endswith(("leader", "listen", "metrics", "advertise")):
        return "HOST:PORT"
    kinds = {field.annotation, *get_args(field.annotation)}
    return "PATH" if Path in kinds else "NUMBER" if kinds & {int, float} else "TEXT"


def _from_environment(fields: dict[str, FieldInfo]) -> dict[str, _Given]:
    """Variables that are unknown (Kubernetes sets some) or empty are ignored."""
    names = {key: PREFIX + key.upper() for key in fields}
    return {key: _Given(os.environ[v], v) for key, v in names.items() if os.environ.get(v)}


def _from_file(path: Path, command: str) -> Iterator[tuple[str, _Given]]:
    """Top-level keys, then those of a table named after the command."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    own = document.get(command)
    for spelt, value in [*document.items(), *(own.items() if isinstance(own, dict) else ())]:
        key = spelt.strip().lower().replace("-", "_")
        if not _is_known(key):
            warning = f"kvferry: ignoring {spelt!r} in {path}: no command has that setting"
            print(printable(warning), file=sys.stderr)
        elif not isinstance(value, dict):
            # As text, so that `true` is a switch's value and never the number 1.
            yield (
                key,
                _Given(
                    str(value).lower() if isinstance(value, bool) else value, f"{spelt} in {path}"
                ),
            )


def _validate(model: type[Settings], given: dict[str, _Given]) -> Settings:
    try:
        return model.model_validate({key: value for key, (value, _) in given.items()})
    except ValidationError as invalid:
        error = invalid.errors()[0]
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not error["loc"]:
        raise StartupError(problem)
    value, where = given[key := str(error["loc"][0])]
    raise StartupError(
        f"{where} cannot be {'that' if key in SECRETS else repr(value):.80}: {problem}"
    )
