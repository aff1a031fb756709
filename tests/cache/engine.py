"""An engine of real workers' device blocks, whose KV is a function of its keys."""

import itertools

from kvferry import PLACEHOLDER
from kvferry_bench.workloads.known_bytes import known_bytes
from tests.support import BLOCKS


class Engine:
    def __init__(self, group, ids=range(BLOCKS), **options):
        self.group, self.cache = group, group.open_cache(**options)
        self._sizes = {rank: worker.block_bytes for rank, worker in group.state().workers.items()}
        self._ids = itertools.cycle(ids)
        self._layers = range(len(self.cache.layer_groups))

    def kv(self, prompt, tokens, positions, layer):
        keys = [prompt.key(min(4 * at + 4, tokens)) for at in positions]
        identities = [int.from_bytes(key[:7]) + layer for key in keys]
        return [known_bytes(identities, rank, size) for rank, size in self._sizes.items()]

    def compute(self, prompt, tokens=None):
        """Fresh blocks that hold the KV of its first tokens. Returns their tables."""
        tokens = len(prompt) if tokens is None else tokens
        positions = range(-(-tokens // 4))
        tables = [[next(self._ids) for _ in positions] for _ in self._layers]
        for layer, table in enumerate(tables if positions else ()):
            data = self.kv(prompt, tokens, positions, layer)
            self.group.client.write(self.group.blocks("device", table), data)
        return tables

    def store(self, prompt, **options):
        return self.cache.store(prompt, self.compute(prompt), **options).result()

    def tables_for(self, lease):
        return [
            [next(self._ids) if at in needed else PLACEHOLDER for at in range(lease.blocks)]
            for needed in lease.needed
        ]

    def check(self, prompt, tokens, tables):
        for layer, table in enumerate(tables):
            held = {at: block for at, block in enumerate(table) if block is not PLACEHOLDER}
            if held:
                found = self.group.read("device", list(held.values()))
                assert found == self.kv(prompt, tokens, held, layer)

    def load(self, prompt, lease):
        loaded = lease.load(tables := self.tables_for(lease)).result()
        self.check(prompt, lease.tokens, tables)
        assert loaded.good_tokens == lease.tokens
        return loaded

    def reuse(self, prompt, **options):
        """The tokens that are hit. Their bytes have been loaded and checked."""
        with self.cache.lookup(prompt, **options).result() as lease:
            self.load(prompt, lease)
        return lease.tokens

    def tier(self, name):
        return self.group.state().cache.tiers[name]
