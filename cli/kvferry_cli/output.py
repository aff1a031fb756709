"""How commands print their results, as text or as JSON."""

import json
import sys
from typing import Any

from pydantic import Field
from rich.console import Console

from kvferry.daemon.settings import Settings

# In a file or a pipe, lines are not wrapped or cut to the width of a terminal.
_WIDTH = None if sys.stdout.isatty() else 1000
# Markup is off because the output includes text from other processes, such as host names.
console = Console(markup=False, highlight=False, emoji=False, width=_WIDTH)


class OutputSettings(Settings):
    """The settings of a command that has a --json flag."""

    as_json: bool = Field(False, alias="json", description="Print JSON instead of text.")


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
