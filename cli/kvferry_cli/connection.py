"""How commands connect to a leader."""

import contextlib
import socket
import tomllib
from typing import Self

from pydantic import Field

from kvferry import Client
from kvferry.daemon.access import ConnectionSettings
from kvferry.daemon.private_files import find_published_leaders
from kvferry.daemon.settings import Address, StartupError
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint
from kvferry.protocol.stubs import call_cache, open_stub
from kvferry.types.addresses import HostPort
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.transfer_pb2 import ForgetGroupRequest, TransferResult

# A command gives up on a call that needs no worker after this many seconds.
CALL_TIMEOUT_S = 5.0
_PROBE_TIMEOUT_S = 2.0


class ClientSettings(ConnectionSettings):
    """The settings of a command that always calls a leader, and the calls that it can make."""

    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")

    def or_private_leader(self) -> Self:
        """Return these settings, or those for an engine's private leader if there is no other.

        Only commands that change nothing use this, since the user has not named that leader.
        """
        if "leader" in self.model_fields_set:
            return self
        files = find_published_leaders()
        if not files or _is_listening(self.leader):
            return self
        if len(files) > 1:
            choices = " or ".join(f"--config {file}" for file in files)
            raise StartupError(f"several engines here have leaders of their own; give {choices}")
        given = self.model_dump(exclude=set(ClientSettings.model_fields), by_alias=True)
        return self.model_validate(given | tomllib.loads(files[0].read_text()))

    def client(self) -> Client:
        """Return a new client for the configured leader."""
        return connect(self.endpoint(self.leader))

    def call_cache(self, request: CacheRequest) -> TransferResult:
        """Make one call that `Client` has no method for, and wait until it has ended."""
        return call_cache(self.endpoint(self.leader), request)

    def forget_group(self, group: str) -> None:
        """Have the leader forget a group whose workers have all gone."""
        endpoint, request = self.endpoint(self.leader), ForgetGroupRequest(group=group)
        with open_stub(endpoint) as stub:
            stub.ForgetGroup(request, metadata=endpoint.metadata, timeout=CALL_TIMEOUT_S)


def _is_listening(address: str) -> bool:
    with (
        contextlib.suppress(OSError),
        socket.create_connection(HostPort.parse(address), _PROBE_TIMEOUT_S),
    ):
        return True
    return False


def connect(leader: Endpoint) -> Client:
    """Return a new client that uses the endpoint's address, token and TLS settings."""
    return Client(leader.address, token=leader.token, tls=leader.tls)
