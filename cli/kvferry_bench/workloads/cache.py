"""A workload that serves random prompts through a group's prefix cache, as an engine would."""

import random

from kvferry import Blocks, Cache, Client, GroupState, KvferryError, Prompt
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.block_ranges import scratch_ids, transfer_workload_ids
from kvferry_bench.workloads.checker import DEFAULT_BLOCK_TOKENS, TIMEOUT_S, Checker

_PROMPTS_PER_ROUND = 4
_MAX_PROMPT_BLOCKS = 6


def open_cache_in_spare_blocks(client: Client, group: GroupState) -> Cache:
    """Open the group's cache, but reserve the blocks of the demo and the transfer workload."""
    reserved = {
        pool: transfer_workload_ids(group, pool).stop
        for pool in ("host", "disk")
        if pool in group.pools
    }
    return client.open_cache(
        group.name,
        block_tokens=group.format.block_tokens or DEFAULT_BLOCK_TOKENS,
        reserved_host_blocks=reserved.get("host", 0),
        reserved_disk_blocks=reserved.get("disk", 0),
    ).result()


class CacheWorkload:
    """Looks up, loads and stores random prompts, and verifies the bytes of every hit.

    The device pool's scratch blocks stand in for an engine's memory. A block's bytes follow from
    its key and from `weights_version`. Whoever removes this salt's blocks from the cache raises
    that number, so that a block which survives is noticed.
    """

    def __init__(self, checker: Checker, salt: str, seed: int | None = None) -> None:
        self.salt = salt
        self.weights_version = 0
        self.cache = open_cache_in_spare_blocks(checker.client, checker.group)
        self._checker = checker
        self._random = random.Random(seed)
        self._device_ids = scratch_ids(checker.group)

    def run_round(self) -> None:
        """Serve a few prompts. The first error ends the round."""
        try:
            for _ in range(_PROMPTS_PER_ROUND):
                self._serve(self._random_prompt())
        except KvferryError as error:
            self._checker.record(error)

    def check_can_store(self, blocks: int) -> None:
        """Raise `CheckFailed` unless one store can fill `blocks` blocks of the cache."""
        source = self._device_ids[0]
        self._checker.client.write(self._device_blocks([source]), self._checker.block_data([0]))
        prompt = self.cache.prompt(range(blocks * self.cache.block_tokens), salt="any")
        stored = self._checker.result(self.cache.store(prompt, [source] * blocks)).stored
        if stored != blocks:
            raise CheckFailed(
                f"the cache of group {self.cache.group} stored only {stored} of {blocks} blocks,"
                " so the rest have leaked"
            )

    def _serve(self, prompt: Prompt) -> None:
        """Load and verify the prompt's hit, write the other blocks, and store the whole prompt."""
        checker, client = self._checker, self._checker.client
        content_ids = [int.from_bytes(key[:7]) + self.weights_version for key in prompt.keys]
        block_table = self._random.sample(self._device_ids, len(content_ids))
        lookup = self.cache.lookup(prompt, lease_timeout=5, timeout=TIMEOUT_S)
        with checker.result(lookup) as lease:
            checker.result(lease.load(block_table, timeout=TIMEOUT_S))
        hit = lease.blocks
        if hit:
            data = client.read(self._device_blocks(block_table[:hit]), timeout=TIMEOUT_S)
            if data != checker.block_data(content_ids[:hit]):
                raise CheckFailed(f"the cache of group {self.cache.group} served wrong bytes")
            checker.record_verified(data, "hit")
            checker.outcomes.update(f"hit from {name}" for name in lease.sources)
        if hit < len(block_table):
            missed = self._device_blocks(block_table[hit:])
            client.write(missed, checker.block_data(content_ids[hit:]), timeout=TIMEOUT_S)
        checker.result(self.cache.store(prompt, block_table, timeout=TIMEOUT_S))

    def _random_prompt(self) -> Prompt:
        """Return a prompt whose blocks each repeat one of three tokens, so that prefixes recur."""
        blocks = self._random.randint(1, min(_MAX_PROMPT_BLOCKS, len(self._device_ids)))
        token_by_block = self._random.choices(range(3), weights=[6, 2, 1], k=blocks)
        tokens = [token for token in token_by_block for _ in range(self.cache.block_tokens)]
        return self.cache.prompt(tokens, salt=self.salt)

    def _device_blocks(self, ids: list[int]) -> Blocks:
        return Blocks("device", ids, self.cache.group)
