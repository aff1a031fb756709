"""How commands connect to a leader."""

from pydantic import Field

from kvferry import Client
from kvferry.daemon.access import ConnectionSettings
from kvferry.daemon.settings import Address
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint


class ClientSettings(ConnectionSettings):
    """The settings of a command that always calls a leader."""

    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")

    def client(self) -> Client:
        """Return a new client for the configured leader."""
        return connect(self.endpoint(self.leader))


def connect(leader: Endpoint) -> Client:
    """Return a new client that uses the endpoint's address, token and TLS settings."""
    return Client(leader.address, token=leader.token, tls=leader.tls)
