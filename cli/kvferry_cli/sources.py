"""Loads a command's settings from its flags, the environment and a TOML file.

pydantic-settings collects the raw values, with a flag taking precedence over a KVFERRY_* variable
and a variable over the file. The command's own settings class then validates them. The two steps
use separate classes so that settings constructed in Python never read the environment.

Inside this module a setting goes by its name in upper case, as in its variable: HOST_SIZE.
"""

import os
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from kvferry.daemon.logs import printable
from kvferry.daemon.settings import PREFIX, SECRETS, Settings, StartupError, flag
from kvferry.daemon.text import read_text
from kvferry_cli.commands import COMMANDS, find_command

# Annotate a field with this to ignore its variable and its TOML key. It is for a setting whose
# value could do harm if it had been meant for another command.
ONLY_A_FLAG = object()


def settings_of(run: Callable[..., None]) -> tuple[type[Settings], dict[str, FieldInfo]]:
    """Return the settings class of a command's function, and its fields by their public names."""
    model: type[Settings] = get_type_hints(run)["settings"]
    return model, {field.alias or name: field for name, field in model.model_fields.items()}


def load_settings(
    command: str, run: Callable[..., None], flags: Mapping[str, object], config_file: Path | None
) -> Settings:
    """Return the validated settings for `run`, given the flags that the user typed.

    A bad value raises a StartupError that names the flag, variable or key that it came from.
    """
    model, fields = settings_of(run)
    raw_fields: dict[str, Any] = {
        name.upper(): (Any, None)
        for name, field in fields.items()
        if ONLY_A_FLAG not in field.metadata
    }

    class Sources(BaseSettings):
        model_config = SettingsConfigDict(
            env_prefix=PREFIX,
            case_sensitive=True,
            env_ignore_empty=True,
            extra="allow",  # A flag-only setting has no field here, and passes through as an extra.
        )

        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, file_settings

    raw_model = create_model("RawSettings", __base__=Sources, **raw_fields)
    file_settings = _ConfigFileSource(raw_model, config_file, command)
    raw_flags: dict[str, Any] = {name.upper(): value for name, value in flags.items()}
    raw = raw_model(**raw_flags).model_dump(exclude_unset=True)
    values = {name.lower(): value for name, value in raw.items()}
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]

    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not error["loc"]:  # The error concerns several settings, and its message names them.
        raise StartupError(problem)
    name = str(error["loc"][0])
    if name in flags:
        origin = flag(name)
    elif os.environ.get(PREFIX + name.upper()):
        origin = PREFIX + name.upper()
    else:
        origin = f"{file_settings.keys_as_written[name.upper()]} in {config_file}"
    # A URL that has an @ may hold a password.
    shown = "that" if name in SECRETS or "@" in str(values[name]) else repr(values[name])
    raise StartupError(f"{origin} cannot be {shown:.80}: {problem}")


class _ConfigFileSource(TomlConfigSettingsSource):
    """One command's values in a TOML file that all commands may share.

    A key in the table named after the command overrides a top-level key. A subcommand's table is
    named after its last word. Keys may be written in any case, with hyphens or underscores.
    """

    def __init__(self, settings_cls: type[BaseSettings], path: Path | None, command: str) -> None:
        self.keys_as_written: dict[str, str] = {}
        self._names = set(settings_cls.model_fields)
        self._command = command.split()[-1]
        super().__init__(settings_cls, path)

    def _read_files(self, files: Any, deep_merge: bool = False) -> dict[str, Any]:
        # The base class would silently skip a pipe or a missing file, and reads only plain UTF-8.
        if files is None:
            return {}
        try:
            document = tomllib.loads(read_text(files))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise StartupError(f"{files} is not valid TOML: {error}") from None
        entries = list(document.items())
        if isinstance(document.get(self._command), dict):
            entries += document[self._command].items()

        values = {}
        for key, value in entries:
            name = key.strip().upper().replace("-", "_")
            if name in self._names and not isinstance(value, dict):
                # A boolean is passed as text, so that `true` is never accepted as the number 1.
                values[name] = str(value).lower() if isinstance(value, bool) else value
                self.keys_as_written[name] = key
            elif not _is_command_or_setting(name.lower()):
                warning = f"kvferry: ignoring {key!r} in {files}: no command has that setting"
                print(printable(warning), file=sys.stderr)
        return values


def _is_command_or_setting(name: str) -> bool:
    """Return whether `name` is a command, or a setting of any command."""
    return any(name == c.split()[-1] or name in settings_of(find_command(c))[1] for c in COMMANDS)
