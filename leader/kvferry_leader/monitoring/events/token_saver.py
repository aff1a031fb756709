"""Keeps one group's tokens in a file, and gives them back to the next leader.

A new leader rebuilds the index from the workers' labels, which have no tokens. The file supplies
them. It never says which blocks are cached: the tokens of a block that the index lacks are ignored.

New tokens are appended to the file. It is written afresh, with the cached blocks only, when it has
doubled in size, and whenever the index has been replaced, as by a reset.
"""

import asyncio
import logging

from kvferry_leader.core.cache.events.feed import EventFeed
from kvferry_leader.monitoring.events.folder import Folder
from kvferry_leader.monitoring.events.token_file import MAX_FRAME_BYTES, decode_frame, encode_frame

log = logging.getLogger("kvferry.leader")

_MIN_GROWTH_BYTES = 1 << 20  # A small file may grow by this much before it is written afresh.
_WRITE_BYTES = 1 << 20
_BACKLOG_TO_SKIP_SLEEP = 4096  # With this many unsaved, the saver does not wait for `wake`.
_RETRY_S = 10.0


def delete_tokens(folder: Folder, group: str) -> None:
    """Delete a group's file of tokens and its draft, in the background."""
    for name in _file_names(group):
        folder.delete_soon(name)


class TokenSaver:
    """Owns one group's file while `run` runs. The leader never waits for it."""

    def __init__(
        self, folder: Folder, group: str, feed: EventFeed, page_lock: asyncio.Lock
    ) -> None:
        """All savers share `page_lock`, so that together they do one page per loop iteration."""
        self._folder, self._group, self._feed, self._page_lock = folder, group, feed, page_lock
        self._name, self._draft_name = _file_names(group)
        self._woken = asyncio.Event()
        # This is the feed's version when the file was last written afresh. While it is None, the
        # file may end in a broken frame, after which nothing could be read.
        self._saved_version: int | None = None
        self._size = self._max_size = 0
        self._blocks_being_written = 0

    @property
    def unsaved_blocks(self) -> int:
        if self._saved_version is None:
            return self._feed.blocks_with_tokens
        return self._feed.unsaved_blocks + self._blocks_being_written

    def wake(self) -> None:
        """Let `run` go on if it has work. Call this regularly."""
        if self._can_append or (self._needs_rewrite and self._feed.is_restored):
            self._woken.set()

    async def run(self) -> None:
        """Load the file, and then keep it up to date, until cancelled."""
        try:
            await self._load()
        except OSError as error:
            self._warn("read", error)
        while True:
            try:
                if self._needs_rewrite and self._feed.is_restored:
                    await self._rewrite()
                elif self._can_append:
                    await self._append()
                    if self._feed.unsaved_blocks < _BACKLOG_TO_SKIP_SLEEP:
                        await self._sleep()  # A busy group's small stores then share a write.
                else:
                    await self._sleep()
            except OSError as error:
                self._saved_version = None
                self._folder.delete_soon(self._draft_name)
                self._warn("write", error)
                await asyncio.sleep(_RETRY_S)

    @property
    def _needs_rewrite(self) -> bool:
        return self._saved_version != self._feed.version or self._size > self._max_size

    @property
    def _can_append(self) -> bool:
        return self._saved_version is not None and self._feed.unsaved_blocks > 0

    async def _load(self) -> None:
        """Give the feed the tokens in the file, up to its first frame that cannot be read."""
        offset = 0
        while True:
            data = memoryview(await self._folder.read(self._name, offset, MAX_FRAME_BYTES))
            used = 0
            while frame := decode_frame(data[used:]):
                # The index must be complete, or the tokens of blocks that it has yet to restore
                # would be ignored.
                while not self._feed.is_restored:
                    await self._sleep()
                self._feed.learn(frame[0])
                used += frame[1]
                await self._yield_to_loop()
            if not used:
                return
            offset += used

    async def _rewrite(self) -> None:
        """Replace the file by one with the cached blocks, unless the index is replaced first."""
        scan = self._feed.start_scan()
        assert scan is not None
        # Until the rename, the tokens that are marked here are in neither file.
        self._saved_version = None
        self._feed.mark_all_saved()
        self._folder.delete_soon(self._draft_name)
        size, frames = 0, bytearray()
        while (page := self._feed.next_tokens(scan)) is not None:
            frames += encode_frame(page)
            if len(frames) >= _WRITE_BYTES:
                await self._folder.append(self._draft_name, bytes(frames))
                size, frames = size + len(frames), bytearray()
            await self._yield_to_loop()
        if scan.version != self._feed.version:
            self._folder.delete_soon(self._draft_name)
            return
        await self._folder.append(self._draft_name, bytes(frames))
        await self._folder.rename(self._draft_name, self._name)
        self._saved_version, self._size = scan.version, size + len(frames)
        self._max_size = 2 * self._size + _MIN_GROWTH_BYTES

    async def _append(self) -> None:
        frames = bytearray()
        try:
            while len(frames) < _WRITE_BYTES and (page := self._feed.take_unsaved()):
                frames += encode_frame(page)
                self._blocks_being_written += len(page.keys)
                if self._feed.unsaved_blocks:
                    await self._yield_to_loop()
            await self._folder.append(self._name, bytes(frames))
            self._size += len(frames)
        finally:
            self._blocks_being_written = 0

    async def _sleep(self) -> None:
        self._woken.clear()
        await self._woken.wait()

    async def _yield_to_loop(self) -> None:
        async with self._page_lock:
            await asyncio.sleep(0)

    def _warn(self, action: str, error: OSError) -> None:
        log.warning(
            f"cannot {action} the tokens of group {self._group} in {self._folder.path}:"
            f" {error.strerror}. Hits go on, but after a restart routers will not hear of the"
            " older blocks until they are hit. Give the leader a --kv-events-dir with room",
            extra={"group": self._group},
        )


def _file_names(group: str) -> tuple[str, str]:
    """Return the names of a group's file, and of the draft that will replace it."""
    return f"{group}.tokens", f"{group}.draft"
