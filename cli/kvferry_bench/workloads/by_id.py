"""Random transfers whose every byte is accounted for, whatever is killed meanwhile."""

import random
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry import (
    Blocks,
    KvferryError,
    TransferFuture,
    TransferResult,
)
from kvferry_bench.workloads.ledger import TIMEOUT_S, BrokenPromise, Ledger
from kvferry_bench.workloads.places import ids_for_load

Block = tuple[str, int]  # a pool and an id

ENGINE = "engine"

_TRANSFERS_PER_ROUND = 24


class Workload:
    """Works by id on the pools that a group owns.

    It knows what each block may hold. That is one identity after a success. After a failure it is
    the old or the new: a leader that died may not have had them forgotten.
    """

    def __init__(
        self,
        ledger: Ledger,
        seed: int | None = None,
        engine: Sequence[NDArray[np.uint8]] = (),
        lasting_pools: Container[str] = (),
        cancels: float = 0,
    ) -> None:
        """`engine` is each rank's blocks of the attached pool ENGINE. `lasting_pools` must never
        lose a block. `cancels` is the share of rounds in which a transfer is cancelled."""
        self._ledger, self._client, self._group = ledger, ledger.client, ledger.group.name
        self._random = random.Random(seed)
        self._engine, self._lasting_pools, self._cancels = engine, lasting_pools, cancels
        owned = [name for name, pool in ledger.group.pools.items() if not pool.attached]
        self._ids = {pool: ids_for_load(ledger.group, pool) for pool in owned or ["host"]}
        if engine:
            self._ids[ENGINE] = range(len(engine[0]))
        self._may_hold: dict[Block, set[int]] = {}  # blocks not in here are not read
        self._must_hold: set[Block] = set()

    def run_round(self) -> None:
        """Write some blocks, copy many at once, and check some."""
        self._write(self._some(self._random.choice(list(self._ids))))
        pending = [copy for _ in range(_TRANSFERS_PER_ROUND) if (copy := self._submit_copy())]
        if pending and self._random.random() < self._cancels:
            self._random.choice(pending)[2].cancel()
        for sources, targets, future in pending:
            error = self._ledger.wait(future)
            self._account(targets, [self._may_hold.get(block) for block in sources], error)
        for block in self._random.sample(list(self._may_hold), min(len(self._may_hold), 4)):
            self.check(block)
        self._tend_engine()

    def check_all(self) -> None:
        for block in list(self._may_hold):
            self.check(block)

    def check(self, block: Block) -> None:
        try:
            data = self._client.read(self._blocks([block]), timeout=TIMEOUT_S)
        except KvferryError as error:
            self._ledger.note(error)
            if error.reason == "CHECKSUM_MISMATCH" and block[0] in self._lasting_pools:
                raise BrokenPromise(f"{self._name(block)} is neither whole nor empty") from None
            if error.reason == "BLOCK_EMPTY":
                if block in self._must_hold:
                    raise BrokenPromise(f"{self._name(block)} has been lost") from None
                del self._may_hold[block]
            return
        self._ledger.note(None)
        self._compare(block, data)

    def _compare(self, block: Block, data: list[bytes]) -> None:
        if not any(self._ledger.content([identity]) == data for identity in self._may_hold[block]):
            raise BrokenPromise(f"{self._name(block)} holds wrong bytes")
        self._ledger.checked_bytes += sum(map(len, data))

    def _tend_engine(self) -> None:
        """Fill what failures left undefined, so that a write which lands late is seen."""
        for index in self._ids.get(ENGINE, ()):
            if (block := (ENGINE, index)) in self._may_hold:
                self._compare(block, [memory[index].tobytes() for memory in self._engine])
                continue
            self._may_hold[block] = {identity := self._random.getrandbits(60)}
            for memory, data in zip(self._engine, self._ledger.content([identity]), strict=True):
                memory[index] = np.frombuffer(data, np.uint8)

    def _write(self, targets: list[Block]) -> None:
        identities = [self._random.getrandbits(60) for _ in targets]
        error = None
        try:
            self._client.write(
                self._blocks(targets), self._ledger.content(identities), timeout=TIMEOUT_S
            )
        except KvferryError as failure:
            error = failure
        self._account(targets, [{identity} for identity in identities], error)

    def _submit_copy(
        self,
    ) -> tuple[list[Block], list[Block], TransferFuture[TransferResult]] | None:
        source, target = self._random.choices(list(self._ids), k=2)
        targets = self._some(target)
        usable = [block for block in self._may_hold if block[0] == source and block not in targets]
        if not usable:
            return None
        sources = self._random.choices(usable, k=len(targets))
        ends, priority = (self._blocks(sources), self._blocks(targets)), self._random.randint(-2, 2)
        return sources, targets, self._client.transfer(*ends, timeout=TIMEOUT_S, priority=priority)

    def _account(
        self, targets: list[Block], contents: list[set[int] | None], error: BaseException | None
    ) -> None:
        self._ledger.note(error)
        for block, content in zip(targets, contents, strict=True):
            self._must_hold.discard(block)
            if content is None or (error and block[0] == ENGINE):
                self._may_hold.pop(block, None)
            elif error is None:
                self._may_hold[block] = content
                if block[0] in self._lasting_pools:
                    self._must_hold.add(block)
            elif block in self._may_hold:
                self._may_hold[block] = self._may_hold[block] | content

    def _some(self, pool: str) -> list[Block]:
        ids = self._ids[pool]
        return [
            (pool, i) for i in self._random.sample(ids, self._random.randint(1, min(4, len(ids))))
        ]

    def _name(self, block: Block) -> str:
        return f"block {block[1]} of pool {block[0]} of group {self._group}"

    def _blocks(self, blocks: list[Block]) -> Blocks:
        return Blocks(blocks[0][0], [block for _, block in blocks], self._group)
