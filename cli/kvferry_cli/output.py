"""How commands print their results, as text or as JSON."""

import json
from typing import Any

from pydantic import Field
from rich.console import Console

from kvferry.daemon.settings import Settings

# Markup is off because the output includes text from other processes, such as host names.
console = Console(markup=False, highlight=False, emoji=False)


class OutputSettings(Settings):
    """The settings of a command that has a --json flag."""

    as_json: bool = Field(False, alias="json", description="Print JSON instead of text.")


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
