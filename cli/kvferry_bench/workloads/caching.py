"""Random prompts through a group's cache. A block's bytes follow from its key, and are checked."""

import random

from kvferry import Blocks, Cache, Client, GroupState, KvferryError, Prompt
from kvferry_bench.workloads.ledger import BLOCK_TOKENS, TIMEOUT_S, BrokenPromise, Ledger
from kvferry_bench.workloads.places import ids_for_load, scratch_ids

_PROMPTS_PER_ROUND = 4
_MOST_BLOCKS = 6


def open_at_the_ends(client: Client, group: GroupState) -> Cache:
    ends = {p: ids_for_load(group, p).stop for p in ("host", "disk") if p in group.pools}
    return client.open_cache(
        group.name,
        block_tokens=group.format.block_tokens or BLOCK_TOKENS,
        reserved_host_blocks=ends.get("host", 0),
        reserved_disk_blocks=ends.get("disk", 0),
    ).result()


class CacheWorkload:
    """Takes what `Workload` leaves at the end of each pool. The device pool is the engine's."""

    def __init__(
        self, ledger: Ledger, salt: str, seed: int | None = None, resets: float = 0
    ) -> None:
        """`resets` is the share of rounds that empty the cache."""
        self._ledger, self._random, self._resets = ledger, random.Random(seed), resets
        self._ids, self._salt = scratch_ids(ledger.group), salt
        # It changes with each reset, and all bytes with it; unless other groups store the old ones.
        self._weights = 0
        self._shares = all(worker.peer_address for worker in ledger.group.workers.values())
        self._cache = open_at_the_ends(ledger.client, ledger.group)

    def run_round(self) -> None:
        try:
            if self._weights % 2 or self._random.random() < self._resets:
                self._weights |= 1  # odd until a reset has succeeded
                self._ledger.see(self._cache.reset(timeout=TIMEOUT_S))
                self._weights += 1
            for _ in range(_PROMPTS_PER_ROUND):
                self._serve(self._some_prompt())
        except KvferryError as error:
            self._ledger.note(error)

    def check_room(self, blocks: int) -> None:
        """So many can be stored at once."""
        self._ledger.client.write(self._device(self._ids[:1]), self._ledger.content([0]))
        prompt = self._cache.prompt(range(blocks * self._cache.block_tokens), salt="any")
        if self._ledger.see(self._cache.store(prompt, [self._ids[0]] * blocks)).stored != blocks:
            raise BrokenPromise("blocks of the cache stay out of use")

    def _serve(self, prompt: Prompt) -> None:
        client, content = self._ledger.client, self._ledger.content
        weights = 0 if self._shares else self._weights
        identities = [int.from_bytes(key[:7]) + weights for key in prompt.keys]
        table = self._random.sample(self._ids, len(identities))
        with self._ledger.see(
            self._cache.lookup(prompt, lease_timeout=5, timeout=TIMEOUT_S)
        ) as lease:
            self._ledger.see(lease.load(table, timeout=TIMEOUT_S))
        if hit := lease.blocks:
            data = client.read(self._device(table[:hit]), timeout=TIMEOUT_S)
            if data != content(identities[:hit]):
                raise BrokenPromise(f"the cache of group {self._cache.group} served wrong bytes")
            self._ledger.outcomes["hit"] += 1
            self._ledger.checked_bytes += sum(map(len, data))
        if table[hit:]:
            client.write(self._device(table[hit:]), content(identities[hit:]), timeout=TIMEOUT_S)
        self._ledger.see(self._cache.store(prompt, table, timeout=TIMEOUT_S))

    def _some_prompt(self) -> Prompt:
        length = self._random.randint(1, min(_MOST_BLOCKS, len(self._ids)))
        turns = self._random.choices(range(3), [6, 2, 1], k=length)
        tokens = [turn for turn in turns for _ in range(self._cache.block_tokens)]
        return self._cache.prompt(tokens, salt=self._salt)

    def _device(self, ids: range | list[int]) -> Blocks:
        return Blocks("device", ids, self._cache.group)
