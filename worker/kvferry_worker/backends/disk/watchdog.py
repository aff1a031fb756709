"""Detects a disk that has stopped answering, so that the leader promises no hits from it."""

import logging

from kvferry_worker.backends.disk.volume import Volume

log = logging.getLogger("kvferry.worker")

_STALLED_AFTER_S = 2.0


class DiskWatchdog:
    """Watches how long the calls in progress have taken. It never touches the disk itself."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._was_slow = False
        self._stalled = False

    def check_stalled(self, heartbeat_timeout_s: float) -> bool:
        """Return whether the disk has stalled, and log when that changes. Call it regularly."""
        # The leader fails a stuck transfer after the heartbeat timeout. The stall is reported
        # before that, so that the caller's next lookup avoids the disk.
        limit_s = min(_STALLED_AFTER_S, heartbeat_timeout_s / 2)
        is_slow = self._volume.longest_wait_s > limit_s
        # Every call looks slow just after this process was paused, so two checks must agree.
        stalled = is_slow and self._was_slow
        if stalled and not self._stalled:
            log.error("the disk at %s has not answered for %g s", self._volume.folder, limit_s)
        elif self._stalled and not stalled:
            log.warning("the disk at %s answers again", self._volume.folder)
        self._was_slow, self._stalled = is_slow, stalled
        return stalled
