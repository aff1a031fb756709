"""The least that a disk pool with checksums could cost: a hash and a system call for each block."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvferry_bench.measurement.timing import wall_seconds

_THREADS = 16


class ChecksummedFile:
    """Copies random blocks between memory and an open file of its size, with no index or leader."""

    def __init__(
        self, descriptor: int, memory: NDArray[np.uint8], block_bytes: int, transfer_blocks: int
    ) -> None:
        self._descriptor = descriptor
        self._blocks = memory.reshape(-1, block_bytes)
        self._transfer_blocks = transfer_blocks
        self._random = np.random.default_rng(0)
        self._threads = ThreadPoolExecutor(_THREADS)

    def bandwidth(self, to_disk: bool) -> float:
        """Run one transfer and return its bandwidth in GB/s."""
        block_bytes = self._blocks.shape[1]
        pairs = zip(self._random_ids(), self._random_ids(), strict=True)

        def copy_blocks(_thread: int) -> None:
            for in_memory, in_file in pairs:  # The threads share this iterator.
                block = self._blocks[in_memory].data
                if to_disk:
                    xxh3_64_intdigest(block)
                    os.pwrite(self._descriptor, block, in_file * block_bytes)
                else:
                    os.preadv(self._descriptor, [block], in_file * block_bytes)
                    xxh3_64_intdigest(block)

        elapsed_s = wall_seconds(lambda: list(self._threads.map(copy_blocks, range(_THREADS))))
        return self._transfer_blocks * block_bytes / elapsed_s / 1e9

    def _random_ids(self) -> list[int]:
        ids: list[int] = self._random.permutation(len(self._blocks)).tolist()
        return ids[: self._transfer_blocks]
