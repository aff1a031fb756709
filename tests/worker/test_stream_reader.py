"""Reading a gRPC stream leaves no task behind, however the stream ends."""

import asyncio
import contextlib

import grpc
import pytest

from kvferry_worker.control.stream_reader import read_stream

RESPONSES = [b"1", b"2", b"3", b"4"]


@contextlib.asynccontextmanager
async def aborted_call():
    """Yield a call whose server sends RESPONSES and aborts. Then check that no task is left."""

    async def serve(_, context):
        for response in RESPONSES:
            await context.write(response)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "dismissed")

    server, method = grpc.aio.server(), grpc.stream_stream_rpc_method_handler(serve)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("S", {"M": method})])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel.stream_stream("/S/M")()
    finally:
        await server.stop(None)
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        assert not (await asyncio.wait(tasks, timeout=10))[1]


async def write_until_it_fails(call):
    # An older gRPC does not fail, but waits for the responses to be read.
    with contextlib.suppress(grpc.RpcError, TimeoutError):
        async with asyncio.timeout(2):
            while True:
                await call.write(b"beat")


def test_every_response_is_received_and_then_the_status_is_raised():
    async def scenario():
        async with aborted_call() as call:
            with pytest.raises(grpc.RpcError, match="dismissed"):
                await read_stream(call, received.append)

    received = []
    asyncio.run(scenario())
    assert received == RESPONSES


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
def test_after_a_failed_write_nothing_leaks_or_arrives_when_the_reader(ending):
    async def scenario():
        def on_response(response):
            received.append(response)
            if ending == "raises":
                raise ValueError
            reader.cancel()

        async with aborted_call() as call:
            await write_until_it_fails(call)
            reader = asyncio.create_task(read_stream(call, on_response))
            await asyncio.gather(reader, return_exceptions=True)

    received = []
    asyncio.run(scenario())
    assert received in ([], RESPONSES[:1])
