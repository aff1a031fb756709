"""How commands connect to a leader."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from pydantic import Field

from kvferry import Client
from kvferry.daemon.access import ConnectionSettings
from kvferry.daemon.settings import Address
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint
from kvferry.protocol.status import from_status
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.transfer_pb2 import ForgetGroupRequest, TransferResult
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S

# A command gives up on a call that needs no worker after this many seconds.
CALL_TIMEOUT_S = 5.0


class ClientSettings(ConnectionSettings):
    """The settings of a command that always calls a leader, and the calls that it can make."""

    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")

    def client(self) -> Client:
        """Return a new client for the configured leader."""
        return connect(self.endpoint(self.leader))

    def call_cache(self, request: CacheRequest) -> TransferResult:
        """Make one call that `Client` has no method for, and wait until it has ended."""
        # The leader answers by the request's own deadline, plus the time to stop the workers.
        timeout_s = request.timeout_s + 2 * DEFAULT_HEARTBEAT_TIMEOUT_S
        endpoint = self.endpoint(self.leader)
        with _stub(endpoint) as stub:
            return stub.Cache(request, metadata=endpoint.metadata, timeout=timeout_s)

    def forget_group(self, group: str) -> None:
        """Have the leader forget a group whose workers have all gone."""
        endpoint, request = self.endpoint(self.leader), ForgetGroupRequest(group=group)
        with _stub(endpoint) as stub:
            stub.ForgetGroup(request, metadata=endpoint.metadata, timeout=CALL_TIMEOUT_S)


@contextmanager
def _stub(endpoint: Endpoint) -> Iterator[TransferServiceStub]:
    """Yield a stub on a new channel, and raise its failures as kvferry's errors."""
    with endpoint.connect() as channel:
        try:
            yield TransferServiceStub(channel)
        except grpc.RpcError as error:
            raise from_status(error) from None


def connect(leader: Endpoint) -> Client:
    """Return a new client that uses the endpoint's address, token and TLS settings."""
    return Client(leader.address, token=leader.token, tls=leader.tls)
