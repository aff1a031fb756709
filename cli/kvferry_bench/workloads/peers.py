"""A workload that pulls blocks from another group, by transfer and by handoff."""

import contextlib
import random
import secrets
from collections.abc import Mapping

from kvferry import Blocks, GroupState, KvferryError
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.checker import TIMEOUT_S, BlockData, Checker

_MAX_TRANSFER_BLOCKS = 4
_TRANSFER_PROBABILITY = 0.5  # The other rounds use a handoff.
_TAKE_PROBABILITY = 0.8  # The other offers are declined.


def can_pull(receiver: GroupState, sender: GroupState) -> bool:
    """Return whether the leader allows a transfer from `sender` to another group, `receiver`."""

    def what_must_match(group: GroupState) -> object:
        block_bytes = [worker.block_bytes for worker in group.workers.values()]
        return group.sharing_domain, group.format, block_bytes

    return (
        receiver.name != sender.name
        and all(worker.peer_address for worker in sender.workers.values())
        and what_must_match(receiver) == what_must_match(sender)
    )


class PeerWorkload:
    """Writes blocks in the `sender` group, moves them to the checker's group, and verifies them."""

    def __init__(
        self,
        checker: Checker,
        sender: str,
        source_ids: Mapping[str, range],
        target_ids: Mapping[str, range],
        seed: int | None = None,
        sender_data: BlockData | None = None,
    ) -> None:
        """Take the ids to use in each group, by pool. Nothing else may use them during a round.

        `sender_data` is needed if the sender splits a block among its ranks in another way.
        """
        self._sender_data = sender_data or checker.block_data
        self._checker = checker
        self._client = checker.client
        self._random = random.Random(seed)
        self._sender = sender
        self._source_ids = source_ids
        self._target_ids = target_ids
        id_ranges = [*source_ids.values(), *target_ids.values()]
        self._max_blocks = min(_MAX_TRANSFER_BLOCKS, *map(len, id_ranges))

    def run_round(self) -> None:
        """Move a few blocks, by one transfer or one handoff. The first error ends the round."""
        count = self._random.randint(1, self._max_blocks)
        source = self._random_blocks(self._sender, self._source_ids, count)
        target = self._random_blocks(self._checker.group.name, self._target_ids, count)
        content_ids = [self._random.getrandbits(60) for _ in range(count)]
        try:
            self._client.write(source, self._sender_data(content_ids), timeout=TIMEOUT_S)
            if self._random.random() < _TRANSFER_PROBABILITY:
                self._checker.result(self._client.transfer(source, target, timeout=TIMEOUT_S))
                # The JSON output has this name for a verified transfer between groups.
                self._verify(target, content_ids, "crossed")
            else:
                self._hand_off(source, target, content_ids)
        except KvferryError as error:
            self._checker.record(error)

    def _hand_off(self, source: Blocks, target: Blocks, content_ids: list[int]) -> None:
        """Offer all blocks, and usually take a suffix, like a decoder that has a prefix cached."""
        handoff_id = secrets.token_hex(8)
        skipped = self._random.randint(0, len(target))
        wanted = Blocks(target.pool, target.ids[skipped:], target.group)
        offer = self._client.offer(handoff_id, source, timeout=TIMEOUT_S)
        try:
            if self._random.random() < _TAKE_PROBABILITY:
                positions = range(skipped, len(target))
                take = self._client.take(handoff_id, wanted, places=positions, timeout=TIMEOUT_S)
                if self._checker.result(take).prefilled:
                    self._verify(wanted, content_ids[skipped:], "prefilled")
        finally:
            # Declining ends an offer that was not taken, which would otherwise have to expire.
            with contextlib.suppress(KvferryError):
                self._checker.result(self._client.decline(handoff_id))
            self._checker.record(self._checker.wait(offer))

    def _verify(self, blocks: Blocks, content_ids: list[int], outcome: str) -> None:
        data = self._client.read(blocks, timeout=TIMEOUT_S)
        if data != self._checker.block_data(content_ids):
            raise CheckFailed(f"group {blocks.group} got wrong bytes from group {self._sender}")
        self._checker.record_verified(data, outcome)

    def _random_blocks(self, group: str, ids_by_pool: Mapping[str, range], count: int) -> Blocks:
        pool = self._random.choice(list(ids_by_pool))
        return Blocks(pool, self._random.sample(ids_by_pool[pool], count), group)
