"""What the commands that call a leader have in common."""

import json
from typing import Any

from pydantic import Field
from rich.console import Console

from kvferry import Client
from kvferry.daemon.access import DialSettings
from kvferry.daemon.settings import Address, Settings
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint

# What others have written is shown as it is, never read as markup.
console = Console(markup=False, highlight=False, emoji=False)


class OutputSettings(Settings):
    as_json: bool = Field(False, alias="json", description="Print JSON, for programs.")


class CallerSettings(DialSettings):
    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")

    def client(self) -> Client:
        return connect(self.endpoint(self.leader))


def connect(leader: Endpoint) -> Client:
    return Client(leader.address, token=leader.token, tls=leader.tls)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
