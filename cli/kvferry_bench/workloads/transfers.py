"""A workload of random writes, transfers and reads by block id, verified even during faults."""

import random
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry import Blocks, KvferryError, TransferFuture, TransferResult
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.block_ranges import transfer_workload_ids
from kvferry_bench.workloads.checker import TIMEOUT_S, Checker

ENGINE_POOL = "engine"  # The name under which the caller attaches `engine_memory`.

_TRANSFERS_PER_ROUND = 24
_READS_PER_ROUND = 4
_MAX_TRANSFER_BLOCKS = 4


class _Block(NamedTuple):
    pool: str
    id: int


class _PendingTransfer(NamedTuple):
    sources: list[_Block]
    targets: list[_Block]
    future: TransferFuture[TransferResult]


class TransferWorkload:
    """Copies blocks at random between a group's pools, and tracks what each block may contain.

    A block's bytes follow from a content id (see `known_bytes`). After a successful write or
    transfer, the target has the source's content. After a failed one it is normally empty, but may
    have its old content or the new one: a leader that died may not have had the workers clear its
    label. The workload therefore keeps a set of possible content ids for each block, and a read
    must match one of them.
    """

    def __init__(
        self,
        checker: Checker,
        seed: int | None = None,
        engine_memory: Sequence[NDArray[np.uint8]] = (),
        durable_pools: Container[str] = (),
        cancel_probability: float = 0,
    ) -> None:
        """Prepare to use the pools that the group's workers own, and the engine's if given.

        `engine_memory` has one array of blocks for each rank, already attached as `ENGINE_POOL`.
        `durable_pools` must never lose a block, whatever is killed. `cancel_probability` is the
        chance that a round cancels one of its transfers.
        """
        self._checker = checker
        self._client = checker.client
        self._group = checker.group.name
        self._random = random.Random(seed)
        self._engine_memory = engine_memory
        self._durable_pools = durable_pools
        self._cancel_probability = cancel_probability
        owned = [name for name, pool in checker.group.pools.items() if not pool.attached]
        self._ids = {pool: transfer_workload_ids(checker.group, pool) for pool in owned or ["host"]}
        if engine_memory:
            self._ids[ENGINE_POOL] = range(len(engine_memory[0]))
        # A block that is missing here has unknown contents, and is never read.
        self._possible_contents: dict[_Block, set[int]] = {}
        # These blocks of durable pools were last written successfully, so they must not be empty.
        self._durable_blocks: set[_Block] = set()

    def run_round(self) -> None:
        """Write a few blocks, run many transfers at once, and verify a few blocks."""
        self._write(self._random_blocks(self._random.choice(list(self._ids))))

        submitted = [self._submit_transfer() for _ in range(_TRANSFERS_PER_ROUND)]
        pending = [transfer for transfer in submitted if transfer is not None]
        if pending and self._random.random() < self._cancel_probability:
            self._random.choice(pending).future.cancel()
        # Transfers that share a block run in submission order, so outcomes are applied that way.
        for sources, targets, future in pending:
            error = self._checker.wait(future)
            contents = [self._possible_contents.get(block) for block in sources]
            self._apply_outcome(targets, contents, error)

        known = list(self._possible_contents)
        for block in self._random.sample(known, min(len(known), _READS_PER_ROUND)):
            self.verify(block)
        self._verify_or_refill_engine_memory()

    def verify_all(self) -> None:
        """Verify every block whose possible contents are known."""
        for block in list(self._possible_contents):
            self.verify(block)

    def verify(self, block: _Block) -> None:
        """Read one block, and raise `CheckFailed` if it is wrong or was lost by a durable pool."""
        try:
            data = self._client.read(self._to_blocks([block]), timeout=TIMEOUT_S)
        except KvferryError as error:
            self._checker.record(error)
            if error.reason == "CHECKSUM_MISMATCH" and block.pool in self._durable_pools:
                raise CheckFailed(
                    f"{self._describe(block)} fails its checksum, but should be complete or empty"
                ) from None
            if error.reason == "BLOCK_EMPTY":
                if block in self._durable_blocks:
                    raise CheckFailed(
                        f"{self._describe(block)} is empty, although its last write succeeded"
                    ) from None
                del self._possible_contents[block]
            return
        self._checker.record(None)
        self._compare(block, data)

    def _compare(self, block: _Block, data: list[bytes]) -> None:
        content_ids = self._possible_contents[block]
        if not any(self._checker.block_data([content_id]) == data for content_id in content_ids):
            raise CheckFailed(f"{self._describe(block)} holds wrong bytes")
        self._checker.record_verified(data)

    def _verify_or_refill_engine_memory(self) -> None:
        """Verify the engine's blocks in place, and refill those that a failure left undefined.

        Refilling exposes a worker that still writes to a block after its transfer has settled.
        """
        for index in self._ids.get(ENGINE_POOL, ()):
            block = _Block(ENGINE_POOL, index)
            if block in self._possible_contents:
                self._compare(block, [memory[index].tobytes() for memory in self._engine_memory])
                continue
            content_id = self._random.getrandbits(60)
            self._possible_contents[block] = {content_id}
            data_by_rank = self._checker.block_data([content_id])
            for memory, data in zip(self._engine_memory, data_by_rank, strict=True):
                memory[index] = np.frombuffer(data, np.uint8)

    def _write(self, targets: list[_Block]) -> None:
        content_ids = [self._random.getrandbits(60) for _ in targets]
        error = None
        try:
            self._client.write(
                self._to_blocks(targets), self._checker.block_data(content_ids), timeout=TIMEOUT_S
            )
        except KvferryError as failure:
            error = failure
        self._apply_outcome(targets, [{content_id} for content_id in content_ids], error)

    def _submit_transfer(self) -> _PendingTransfer | None:
        """Submit a transfer between two random pools, unless the source has no known block."""
        source_pool, target_pool = self._random.choices(list(self._ids), k=2)
        targets = self._random_blocks(target_pool)
        candidates = [
            block
            for block in self._possible_contents
            if block.pool == source_pool and block not in targets
        ]
        if not candidates:
            return None
        sources = self._random.choices(candidates, k=len(targets))
        future = self._client.transfer(
            self._to_blocks(sources),
            self._to_blocks(targets),
            timeout=TIMEOUT_S,
            priority=self._random.randint(-2, 2),
        )
        return _PendingTransfer(sources, targets, future)

    def _apply_outcome(
        self, targets: list[_Block], contents: list[set[int] | None], error: BaseException | None
    ) -> None:
        """Update what the targets may contain after an attempt to give them `contents`."""
        self._checker.record(error)
        for block, content in zip(targets, contents, strict=True):
            self._durable_blocks.discard(block)
            # A failed transfer can leave the engine's memory partly written.
            if content is None or (error and block.pool == ENGINE_POOL):
                self._possible_contents.pop(block, None)
            elif error is None:
                self._possible_contents[block] = content
                if block.pool in self._durable_pools:
                    self._durable_blocks.add(block)
            elif block in self._possible_contents:
                # Blocks share these sets, so the union must make a new one.
                self._possible_contents[block] = self._possible_contents[block] | content

    def _random_blocks(self, pool: str) -> list[_Block]:
        ids = self._ids[pool]
        count = self._random.randint(1, min(_MAX_TRANSFER_BLOCKS, len(ids)))
        return [_Block(pool, block_id) for block_id in self._random.sample(ids, count)]

    def _describe(self, block: _Block) -> str:
        return f"block {block.id} of pool {block.pool} of group {self._group}"

    def _to_blocks(self, blocks: list[_Block]) -> Blocks:
        return Blocks(blocks[0].pool, [block.id for block in blocks], self._group)
