"""Checks the settings that an engine passes on to its private workers."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

# The connector gives the workers these settings, or depends on their defaults.
_NOT_SETTABLE_BY_REASON = {
    "the connector starts the leader and connects the workers to it": (
        "leader supervised token token_file tls tls_ca tls_cert tls_key tls_server_name"
    ),
    "it follows from the engine's ranks and its own group setting": "group rank ranks gpu",
    "the workers take their format from the engine": (
        "model model_id dtype block_tokens block_bytes segments"
    ),
}
_NOT_SETTABLE = {
    name: why for why, names in _NOT_SETTABLE_BY_REASON.items() for name in names.split()
}


def check_worker_settings(values: Mapping[str, Any]) -> None:
    """Raise ValueError, naming each of these settings that a private worker would not accept."""
    # The worker's package is large, and most engines have no setting for it to check.
    from kvferry_worker.settings import WorkerSettings

    known = [name for name in WorkerSettings.model_fields if name not in _NOT_SETTABLE]
    problems = [
        f"{name} cannot be set, since {_NOT_SETTABLE[name]}"
        for name in values
        if name in _NOT_SETTABLE
    ]
    if unknown := [name for name in values if name not in known and name not in _NOT_SETTABLE]:
        problems.append(f"a worker has no {', '.join(unknown)}, but has {', '.join(known)}")
    try:
        WorkerSettings.model_validate({name: values[name] for name in known if name in values})
    except ValidationError as invalid:
        problems.append(describe_problems(invalid))
    if problems:
        raise ValueError(f"in the private workers' settings, {'; '.join(problems)}")


def describe_problems(invalid: ValidationError) -> str:
    """Format pydantic's errors as one line. One that concerns several settings has no location."""
    problems = []
    for error in invalid.errors():
        where, what = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        problems.append(f"{where}: {what}" if where else what)
    return "; ".join(problems)
