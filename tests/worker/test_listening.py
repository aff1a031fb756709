import asyncio
import contextlib

import grpc
import pytest

from kvferry_worker.control.stream_reader import listen

RESPONSES = [b"1", b"2", b"3", b"4"]


@contextlib.asynccontextmanager
async def call_that_is_ended():
    """Its server says a few things and hangs up. Afterwards, no task may be left."""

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


def test_every_response_is_taken_and_then_the_status_is_raised():
    async def scenario():
        async with call_that_is_ended() as call:
            with pytest.raises(grpc.RpcError, match="dismissed"):
                await listen(call, taken.append)

    taken = []
    asyncio.run(scenario())
    assert taken == RESPONSES


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
def test_nothing_is_left_or_taken_after_a_failed_write_when_the_listener(ending):
    async def scenario():
        def take(response):
            taken.append(response)
            if ending == "raises":
                raise ValueError
            listener.cancel()

        async with call_that_is_ended() as call:
            await write_until_it_fails(call)
            listener = asyncio.create_task(listen(call, take))
            await asyncio.gather(listener, return_exceptions=True)

    taken = []
    asyncio.run(scenario())
    assert taken in ([], RESPONSES[:1])
