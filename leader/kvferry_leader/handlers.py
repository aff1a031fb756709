"""The edge of every gRPC handler: decoding comes in here, and errors go out as statuses."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from kvferry.checks import check_understood
from kvferry.errors import InvalidRequest, KvferryError
from kvferry.status import to_status
from kvferry.v1.transfer_pb2 import SessionRequest

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Method = Callable[[Any, Context], Awaitable[object]]

# By whether the requests and the responses are streams.
_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def add_service(server: grpc.aio.Server, name: str, service: object) -> None:
    """Serve each RPC of a service with the method of that name.

    A method streams responses by writing to its context: messages, or bytes already encoded. If
    it may cancel a write, it sends the initial metadata beforehand: gRPC would else try to send
    that twice, with the write and with the status, and the status would be lost.
    """
    methods = descriptor_pool.Default().FindServiceByName(name).methods
    handlers = {method.name: _handler(method, getattr(service, method.name)) for method in methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def _handler(descriptor: MethodDescriptor, method: Method) -> Any:
    request_type = message_factory.GetMessageClass(descriptor.input_type)

    def decode(data: bytes) -> Message:
        try:
            request = request_type.FromString(data)
        except DecodeError:
            raise InvalidRequest(f"the message is not a {descriptor.input_type.name}") from None
        if request_type is not SessionRequest:  # whose calls are refused one by one
            check_understood(request)
        return request

    async def decode_each(context: Context) -> AsyncIterator[Message]:
        while isinstance(data := await context.read(), bytes):
            yield decode(data)

    async def handle(request: Any, context: Context) -> object:
        try:
            streaming = descriptor.client_streaming
            return await method(decode_each(context) if streaming else decode(request), context)
        except KvferryError as error:
            await context.abort(*to_status(error))
        except grpc.aio.InternalError:  # the caller went away in the middle of a message
            return None

    kind = _HANDLER_KINDS[descriptor.client_streaming, descriptor.server_streaming]
    return kind(handle, response_serializer=_encode)


def _encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
