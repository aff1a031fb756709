"""Plans the removal of blocks from the disk pool, and of the files of earlier formats."""

from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.disk.storage import DiskStorage
from kvferry_worker.backends.interface import ChunkedPlan, RunCopy, TaskPlan
from kvferry_worker.memory.pools import PoolBlocks
from kvferry_worker.threads.spawn import run_in_new_thread

# Each chunk is synced. It is small enough not to look like a stall where zeros must be written.
_OVERWRITE_CHUNK_BYTES = 64 << 20


def plan_removal(blocks: PoolBlocks, overwrite: bool) -> ChunkedPlan:
    """Return the plan that records these blocks as empty, and perhaps overwrites their bytes."""
    pool, block_bytes = blocks.pool, blocks.pool.block_bytes
    assert isinstance(pool, DiskPool)

    def run_chunk(start: int, length: int) -> None:
        pool.remove_blocks(blocks.part(start // block_bytes, length // block_bytes).ids, overwrite)

    count = max(_OVERWRITE_CHUNK_BYTES // block_bytes, 1) if overwrite else len(blocks.ids)
    return ChunkedPlan(run_chunk, count * block_bytes, pool.scheduler)


class DeleteEarlierFormats(TaskPlan):
    """Deletes all the files that the storage has set aside."""

    def __init__(self, storage: DiskStorage) -> None:
        super().__init__()
        self._storage = storage

    async def run(self, run_copy: RunCopy) -> None:
        await run_in_new_thread(self._storage.delete_set_aside)
