"""Notices a disk that has stopped answering, so that the leader promises no blocks from it."""

import logging

from kvferry_worker.backends.disk.volume import Volume

log = logging.getLogger("kvferry.worker")

_STALLED_AFTER_S = 2.0


class DiskWatch:
    """Judges from the calls that are under way. It never touches the disk itself."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._was_slow = self._stalled = False

    def check(self, silence_limit_s: float) -> bool:
        """Return whether the disk has stalled, and log when that changes. Call it regularly."""
        # This is sooner than the silence limit, after which a stuck transfer ends for its caller.
        limit_s = min(_STALLED_AFTER_S, silence_limit_s / 2)
        is_slow = self._volume.longest_wait_s > limit_s
        # Every call looks slow just after this process was paused, so one look is not enough.
        stalled, self._was_slow = is_slow and self._was_slow, is_slow
        folder = self._volume.data.path.parent
        if stalled and not self._stalled:
            log.error("the disk at %s has not answered for %g s", folder, limit_s)
        elif self._stalled and not stalled:
            log.warning("the disk at %s answers again", folder)
        self._stalled = stalled
        return stalled
