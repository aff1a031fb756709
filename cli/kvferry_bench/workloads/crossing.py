"""Blocks from another group, by transfer and by handoff, with every byte checked."""

import contextlib
import random
import secrets
from collections.abc import Mapping

from kvferry import Blocks, GroupState, KvferryError
from kvferry_bench.workloads.ledger import TIMEOUT_S, BrokenPromise, Ledger


def can_pull(receiver: GroupState, sender: GroupState) -> bool:
    def holds(group: GroupState) -> object:
        return group.format, [worker.block_bytes for worker in group.workers.values()]

    has_ports = all(worker.peer_address for worker in sender.workers.values())
    return receiver.name != sender.name and has_ports and holds(receiver) == holds(sender)


class PeerWorkload:
    def __init__(
        self,
        ledger: Ledger,
        sender: str,
        sources: Mapping[str, range],
        targets: Mapping[str, range],
        seed: int | None = None,
    ) -> None:
        """`sources` and `targets` are, by pool, the ids that it has to itself during a round."""
        self._ledger, self._client, self._random = ledger, ledger.client, random.Random(seed)
        self._ends = (sender, sources), (ledger.group.name, targets)
        self._most = min(4, *(len(ids) for _, pools in self._ends for ids in pools.values()))

    def run_round(self) -> None:
        count = self._random.randint(1, self._most)
        source, target = (self._some(group, pools, count) for group, pools in self._ends)
        identities = [self._random.getrandbits(60) for _ in range(count)]
        try:
            self._client.write(source, self._ledger.content(identities), timeout=TIMEOUT_S)
            if self._random.random() < 0.5:
                self._ledger.see(self._client.transfer(source, target, timeout=TIMEOUT_S))
                self._check(target, identities, "crossed")
            else:
                self._hand_off(source, target, identities)
        except KvferryError as error:
            self._ledger.note(error)

    def _hand_off(self, source: Blocks, target: Blocks, identities: list[int]) -> None:
        name, has = secrets.token_hex(8), self._random.randint(0, len(target))
        lacking = Blocks(target.pool, target.ids[has:], target.group)
        offer = self._client.offer(name, source, timeout=TIMEOUT_S)
        try:
            if self._random.random() < 0.8:
                places = range(has, len(target))
                take = self._client.take(name, lacking, places=places, timeout=TIMEOUT_S)
                if self._ledger.see(take).prefilled:
                    self._check(lacking, identities[has:], "prefilled")
        finally:
            with contextlib.suppress(KvferryError):
                self._ledger.see(self._client.decline(name))
            self._ledger.note(self._ledger.wait(offer))

    def _check(self, blocks: Blocks, identities: list[int], outcome: str) -> None:
        data = self._client.read(blocks, timeout=TIMEOUT_S)
        if data != self._ledger.content(identities):
            raise BrokenPromise(f"group {blocks.group} got wrong bytes from another")
        self._ledger.outcomes[outcome] += 1
        self._ledger.checked_bytes += sum(map(len, data))

    def _some(self, group: str, pools: Mapping[str, range], count: int) -> Blocks:
        pool = self._random.choice(list(pools))
        return Blocks(pool, self._random.sample(pools[pool], count), group)
