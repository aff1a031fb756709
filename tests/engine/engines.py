"""A stand-in for an engine, which uses kvferry as a connector does, and checks every byte."""

import contextlib
import hashlib
from dataclasses import replace

import numpy as np

from kvferry import Blocks, Client, Format, FullAttention, Prompt, shared_array
from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from kvferry_engine.connection import CacheConnection
from tests.support import wait_until

BLOCKS, BLOCK_BYTES, BLOCK_TOKENS = 8, 8192, 4
FORMAT = Format(dtype="float16", block_tokens=BLOCK_TOKENS, shape="2 layers")
FULL = (FullAttention(),)


class Engine(contextlib.ExitStack):
    """A prompt is named by a number, and has `BLOCKS` blocks in each layer group."""

    def __init__(self, address, identity, group="default", ranks=1, token=None, **differences):
        """`differences` may have `block_bytes`, `layers` and the fields of a format."""
        super().__init__()
        self.identity, self.group = identity, group
        block_bytes = differences.pop("block_bytes", BLOCK_BYTES)
        self._layers = layers = differences.pop("layers", FULL)
        self._format = format = replace(FORMAT, model_id=identity, **differences)
        self.memory = [shared_array((BLOCKS * len(layers), block_bytes)) for _ in range(ranks)]
        self.client, names = self.enter_context(Client(address, token=token)), PoolNames.unique("e")
        self.keepers = []
        try:
            for rank, memory in enumerate(self.memory):
                place = {"group": group, "rank": rank, "ranks": ranks, "layer_groups": layers}
                self.keepers.append(AttachmentKeeper(self.client, names, [memory], format, **place))
                self.callback(self.keepers[-1].close)
            cache = {"block_tokens": format.block_tokens, "layer_groups": layers}
            self.connection = CacheConnection(Client(address, token=token), group, names, **cache)
            self.callback(self.connection.close)
        except BaseException:
            self.close()
            raise

    @property
    def cache(self):
        return wait_until(lambda: self.connection.cache)

    def prompt(self, number):
        tokens = self._format.block_tokens
        return Prompt([number] * (BLOCKS * tokens), tokens, salt=self.identity)

    def compute(self, number):
        for memory, content in zip(self.memory, self._content(number), strict=True):
            memory[:] = content

    def store(self, *numbers):
        """Compute and store prompts, and wait until they are on disk too, if there is one."""
        for number in numbers:
            self.compute(number)
            self.cache.store(self.prompt(number), self._tables()).result()
            wait_until(lambda: not self.client.state().groups[self.group].cache.backlog)

    def load(self, number):
        """Return how many of a prompt's blocks hit, after checking their bytes."""
        for memory in self.memory:
            memory[:] = 0
        with self.cache.lookup(self.prompt(number)).result() as lease:
            if lease.blocks:
                lease.load(self._tables()).result()
            self.check(number, lease.blocks)
            return lease.blocks

    def check(self, number, blocks=BLOCKS):
        for memory, content in zip(self.memory, self._content(number), strict=True):
            assert np.array_equal(memory[:blocks], content[:blocks])

    def all_blocks(self):
        return Blocks(self.cache.pool, range(BLOCKS), self.group)

    def _tables(self):
        return [range(n * BLOCKS, (n + 1) * BLOCKS) for n in range(len(self._layers))]

    def _content(self, number):
        for rank, memory in enumerate(self.memory):
            seed = repr((self._format, self._layers, number, rank)).encode()
            content = hashlib.shake_128(seed).digest(memory.size)
            yield np.frombuffer(content, np.uint8).reshape(memory.shape)
