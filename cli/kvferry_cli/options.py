"""Turns a function that takes settings into a command, with a flag for each setting.

Typer parses the command line and prints the help. It collects flags as plain text, which
`sources.py` merges with the environment and the TOML file, and validates.

pydantic-settings' own flag parser is not used, because it would accept the token as a flag, reject
values that start with a hyphen, and suggest nothing for a mistyped flag.
"""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic.fields import FieldInfo

from kvferry.daemon.settings import PREFIX, SECRETS, flag
from kvferry_cli.sources import load_settings, settings_of

_CONFIG_FIELD = FieldInfo(
    annotation=Path, default=None, description="A TOML file that holds any of these settings."
)


def add_command(app: typer.Typer, name: str, run: Callable[..., None]) -> None:
    """Add `run` to `app` as the command `name`, or as its last word if `name` has two.

    The first parameter of `run` is `settings`, and any others are positional arguments. Its
    docstring becomes the command's help.
    """
    _, *arguments = inspect.signature(run).parameters.values()
    _, fields = settings_of(run)

    def command(config: str | None, **parsed: Any) -> None:
        positional = [parsed.pop(argument.name) for argument in arguments]
        flags = {key: value for key, value in parsed.items() if value is not None}
        config = config or os.environ.get(f"{PREFIX}CONFIG")
        run(load_settings(name, run, flags, Path(config) if config else None), *positional)

    # Typer learns a command's flags from its signature, so build one from the fields.
    options = [_option(key, field) for key, field in fields.items() if key not in SECRETS]
    parameters = [*arguments, *options, _option("config", _CONFIG_FIELD)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name.split()[-1], help=inspect.getdoc(run))(command)


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the parameter that declares a setting's flag. Its value is None if not given."""
    is_switch = field.annotation is bool
    default = f" Default: {field.default}." if field.default else ""
    option = typer.Option(
        None,
        flag(name),
        help=f"{field.description}{default}",
        show_default=False,
        metavar="" if is_switch else _metavar(name, field),
        rich_help_panel="Access" if name.startswith(("tls", "token_", "insecure")) else None,
    )
    annotation = bool | None if is_switch else str | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )


def _metavar(name: str, field: FieldInfo) -> str:
    """Return the placeholder that the help shows for a flag's value."""
    if name.endswith(("_size", "_bytes")):
        return "SIZE"
    if name.endswith(("leader", "listen", "metrics", "advertise", "kv_events")):
        return "HOST:PORT"
    if name == "object_store":
        return "URL"
    types = {field.annotation, *get_args(field.annotation)}
    if Path in types:
        return "PATH"
    return "NUMBER" if types & {int, float} else "TEXT"
