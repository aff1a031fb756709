"""Makes single blocking calls to the leader, for those that `Client` has no method for."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from kvferry.protocol.channels import Endpoint
from kvferry.protocol.status import from_status
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.transfer_pb2 import TransferResult
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S


@contextmanager
def open_stub(endpoint: Endpoint) -> Iterator[TransferServiceStub]:
    """Yield a stub on a new channel, and raise its failures as kvferry's errors."""
    with endpoint.connect() as channel:
        try:
            yield TransferServiceStub(channel)
        except grpc.RpcError as error:
            raise from_status(error) from None


def call_cache(endpoint: Endpoint, request: CacheRequest) -> TransferResult:
    """Make one cache call, and wait until it has ended."""
    # The leader answers by the request's own deadline, plus the time to stop the workers.
    timeout_s = request.timeout_s + 2 * DEFAULT_HEARTBEAT_TIMEOUT_S
    with open_stub(endpoint) as stub:
        return stub.Cache(request, metadata=endpoint.metadata, timeout=timeout_s)
