"""An engine that forks, prints what each child did, and checks that it is unharmed.

Usage: python -m tests.service.forking_engine LEADER SCENARIO
"""

import asyncio
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading

import kvferry
from kvferry import AsyncClient, Blocks, Client

GROUP = "forking"
DATA = [b"a" * 4096]


def blocks(pool, block):
    return Blocks(pool, [block], GROUP)


def in_a_child(function, leave=os._exit):
    """Run `function` in a forked child and return its exit status. An alarm ends a hung child."""
    if (child := os.fork()) == 0:
        signal.alarm(30)
        function()
        leave(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def held_by_another_thread(*locks):
    held, forked = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            forked.wait()

    threading.Thread(target=hold).start()
    held.wait()
    parent = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == parent:
            forked.set()


def reason(call):
    try:
        call()
    except kvferry.KvferryError as error:
        return error.reason
    return None


class Engine:
    """Holds an open instance of every kind of client object."""

    def __init__(self, address):
        self.address = address
        self.client, self.async_client = Client(address), AsyncClient(address)
        self.unused = Client(address)
        client = self.client
        asyncio.run(self.async_client.state())
        client.write(blocks("device", 0), DATA)
        self.cache = client.open_cache(GROUP, block_tokens=4, reset=True).result()
        self.prompt = self.cache.prompt(range(4))
        self.ended = self.cache.store(self.prompt, [0])
        self.ended.result()
        self.lease = self.cache.lookup(self.prompt).result()
        self.memory = kvferry.shared_array((1, 4096))
        self.attachment = client.attach("engine", self.memory, group=GROUP)
        self.handoff = f"offer-{os.getpid()}"
        self.pending = client.offer(self.handoff, blocks("device", 0))
        self.called_in = []
        self.pending.add_done_callback(lambda _: self.called_in.append(os.getpid()))

    def locks(self):
        core = self.client._core
        return (
            *(core.session._lock, self.unused._core.session._lock, core._attachments_lock),
            *(core._gate._lock, self.attachment._state_changed),
            *(self.pending._condition, self.ended._condition),
        )

    def use_everything(self):
        client, async_client, here = self.client, self.async_client, blocks("device", 0)

        async def await_it():
            await self.pending

        for call in (
            lambda: client.transfer(here, blocks("device", 1)),
            lambda: client.write(here, DATA),
            lambda: client.read(here),
            lambda: client.attach("other", self.memory, group=GROUP),
            lambda: client.open_cache(GROUP),
            lambda: client.offer("other", here),
            lambda: client.take(self.handoff, blocks("device", 1)),
            lambda: client.decline(self.handoff),
            lambda: client.locate(self.prompt, group=GROUP),
            client.state,
            client.wait_ready,
            lambda: self.cache.lookup(self.prompt),
            lambda: self.cache.store(self.prompt, [0]),
            lambda: self.cache.sequence(self.prompt).step(4, [0]),
            self.cache.reset,
            lambda: self.lease.load([1]),
            self.pending.result,
            lambda: asyncio.run(await_it()),
            lambda: asyncio.run(async_client.state()),
            lambda: asyncio.run(async_client.read(here)),
        ):
            assert reason(call) == "INVALID_REQUEST"
        assert len(concurrent.futures.wait([self.pending, self.ended]).done) == 2
        assert self.ended.result().stored == 1
        assert not (error := self.pending.exception()).settled
        assert (self.pending.cancel(), self.called_in) == (False, [])
        assert (self.pending.wait_settled(None), client.wait_settled(error, None)) == (False, False)
        attachment = self.attachment
        assert (attachment.attached, attachment.wait_attached(None)) == (False, False)
        assert (attachment.fence(None), attachment.close(None)) == (False, False)
        self.lease.release().result()
        self.unused.close()
        with client, self.lease, attachment:
            asyncio.run(async_client.close(cancel=True))

    def drop_everything(self):
        vars(self).clear()
        gc.collect()

    def check_unharmed(self):
        assert self.attachment.attached
        assert not self.pending.done()
        assert self.lease.load([1]).result().good_tokens == 4
        self.client.take(self.handoff, blocks("engine", 0)).result()
        assert (self.pending.result().taken, [self.memory.tobytes()]) == (True, DATA)
        assert self.unused.read(blocks("device", 1)) == DATA


def inherited(address):
    engine = Engine(address)
    with held_by_another_thread(*engine.locks()):
        print(in_a_child(engine.use_everything, sys.exit))
    print(in_a_child(engine.drop_everything, sys.exit))
    child = multiprocessing.get_context("fork").Process(target=engine.use_everything)
    child.start()
    child.join()
    print(child.exitcode)
    engine.check_unharmed()


def new_client(address):
    def read_with(client):
        with client:
            print(reason(lambda: client.read(blocks("device", 0))) or "read", flush=True)

    early = Client(address)
    in_a_child(early.state)
    early.write(blocks("device", 0), DATA)
    unused = Client(address)
    in_a_child(lambda: read_with(unused))
    in_a_child(lambda: read_with(Client(address)))
    assert early.read(blocks("device", 0)) == DATA


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    {"inherited": inherited, "new-client": new_client}[sys.argv[2]](sys.argv[1])
