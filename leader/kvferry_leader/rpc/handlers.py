"""Wraps every gRPC handler, to decode its requests and turn its errors into gRPC statuses."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from kvferry.errors import KvferryError
from kvferry.protocol.status import to_status
from kvferry.v1.transfer_pb2 import SessionRequest, TransferResult
from kvferry.validation.requests import reject_unknown_fields
from kvferry_leader.rpc.decoding import decode
from kvferry_leader.rpc.pacing import Pacer

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Method = Callable[[Any, Context], Awaitable[object]]

# The key says whether the requests are a stream, and whether the responses are.
_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def add_service(
    server: grpc.aio.Server, name: str, service: object, pacer: Pacer | None = None
) -> None:
    """Serve each RPC of a service with the method of that name.

    A method streams responses by writing to its context: messages, or bytes already encoded. If
    it may cancel a write, it sends the initial metadata beforehand: otherwise gRPC would send
    that twice, with the write and with the status, and the status would be lost.

    With a `pacer`, each message waits for it before it is decoded.
    """
    methods = descriptor_pool.Default().FindServiceByName(name).methods
    handlers = {m.name: _handler(m, getattr(service, m.name), pacer) for m in methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def set_error(context: Context, error: KvferryError, result: TransferResult | None = None) -> None:
    """Make the call end with `error` when its handler returns.

    This replaces `context.abort`, whose exception gRPC keeps in a reference cycle, together with
    the handler's frames and so the request.
    """
    code, message, metadata = to_status(error, result)
    context.set_code(code)
    context.set_details(message)
    context.set_trailing_metadata(metadata)


def _handler(descriptor: MethodDescriptor, method: Method, pacer: Pacer | None) -> Any:
    request_type = message_factory.GetMessageClass(descriptor.input_type)

    async def read(data: bytes, context: Context) -> Message | bytes:
        if request_type is SessionRequest:  # `ClientSession` decodes and paces these itself.
            return data
        if pacer:
            await pacer.wait(context.peer())
        reject_unknown_fields(request := decode(request_type, data))
        return request

    async def read_each(context: Context) -> AsyncIterator[Message | bytes]:
        while isinstance(data := await context.read(), bytes):
            yield await read(data, context)

    async def handle(request: Any, context: Context) -> object:
        try:
            if descriptor.client_streaming:
                return await method(read_each(context), context)
            return await method(await read(request, context), context)
        except KvferryError as error:
            set_error(context, error)
        except grpc.aio.InternalError:  # The caller went away in the middle of a message.
            pass
        return None

    kind = _HANDLER_KINDS[descriptor.client_streaming, descriptor.server_streaming]
    return kind(handle, response_serializer=_encode)


def _encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
