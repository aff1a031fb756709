"""What a backend implements to give the worker a pool outside memory, such as on a disk.

Storage differs from memory in two ways. Its blocks outlive the process, so it also records their
format and the group metadata. And its I/O may hang, so the methods that the event loop calls must
do none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.types.format import Format
from kvferry.validation.ids import Ids
from kvferry_worker.memory.pools import Pool, PoolBlocks


class StoragePool(Pool, ABC):
    """A pool whose blocks are read and written with blocking calls, on any thread but the loop's.

    The peer backend uses these methods to reach the blocks without knowing the kind of storage. A
    subclass keeps the saved labels true, whenever the process may be killed:

    - When it is created, it loads the saved labels into `_stamps` and `block_metadata`.
    - It overrides `clear_stamps`, so that a block's saved label is erased before the block is
      overwritten. Otherwise a crash could leave an old label on new bytes.
    - It saves a new label only in `commit`, which `plan_whole_blocks` calls after the last chunk.
    - If it finds a block damaged, it clears that block's stamp and raises. The worker then reports
      the block to the leader.

    The worker does not wait for a copy on storage before it releases an engine's memory. So a
    subclass does its I/O in a staging buffer, and touches an attached pool only inside
    `PoolBlocks.with_span`, where it must not wait for the storage.
    """

    @abstractmethod
    def read_blocks(self, ids: Ids, target: PoolBlocks) -> None:
        """Copy these blocks into `target`, which is in memory."""

    @abstractmethod
    def write_blocks(self, source: PoolBlocks, ids: Ids, stamp: int) -> None:
        """Copy `source`, which is in memory or in this pool, into these blocks.

        Their stamps must have been cleared. They count as empty until `commit`.
        """

    @abstractmethod
    def commit(self, ids: Ids, stamp: int) -> None:
        """Store the labels of blocks that have been written in full."""

    @abstractmethod
    def save_group_metadata(
        self, metadata: bytes, on_done: Callable[[KvferryError | None], object]
    ) -> None:
        """Start to store the group metadata, without blocking. `on_done` may run on any thread."""


class WantedBlocks(NamedTuple):
    """Describes the set-aside blocks that a new engine could use."""

    name: str  # They were set aside under a name that starts with this.
    format: Format  # Its model id does not count.
    block_bytes: int
    model_id: str | None  # This is None if any will do.


class Storage(ABC):
    """Opened storage, which becomes a pool once the size of a block is known.

    `format`, `block_bytes` and `stripe_ranks` are those of the blocks that it already holds, or
    else those from the settings. `group_metadata` is what an earlier process saved.
    """

    format: Format
    block_bytes: int  # This is zero if it is not known yet.
    stripe_ranks: tuple[int, ...]
    group_metadata: bytes
    has_recorded_format: bool  # Whether the first three come from the files, not the settings.

    @abstractmethod
    def create_pool(self, block_bytes: int) -> StoragePool:
        """Divide the storage into blocks or stripes of this size, and load their labels."""

    @abstractmethod
    def reserve(self) -> None:
        """Claim the space at startup, although the size of a block is not known. This may block."""

    @abstractmethod
    def set_format(
        self, format: Format, block_bytes: int, stripe_ranks: tuple[int, ...] = ()
    ) -> None:
        """Note the format to record with the next write, without blocking."""

    @abstractmethod
    def set_aside(self, name: str) -> None:
        """Give up the format and the pool, and keep its blocks under `name` while there is room.

        Once this returns, even a new process finds no format. No copy is running. This may block.
        """

    @abstractmethod
    def has_set_aside(self, wanted: WantedBlocks) -> bool:
        """Return whether `bring_back` would find such blocks, without blocking."""

    @abstractmethod
    def bring_back(self, wanted: WantedBlocks) -> None:
        """Take such blocks and their format into use, if there are any. This may block.

        It is called only while the storage has no format.
        """

    @abstractmethod
    def describe_recorded_format(self) -> str | None:
        """Say where a format is recorded and how to erase it, or return None if none is."""

    @abstractmethod
    def check_stalled(self, heartbeat_timeout_s: float) -> bool:
        """Return whether the storage has stopped answering. The event loop polls this."""
