"""Logs an engine's hit rate, and where its hits came from, at regular intervals."""

import threading
from collections import Counter

from kvferry import Lease
from kvferry_engine.logs import log

INTERVAL_S = 10.0


class HitLog:
    """Owns the counts since the last line. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked_blocks = 0
        self._hit_blocks: Counter[str] = Counter()  # by source

    def record(self, asked_blocks: int, lease: Lease) -> None:
        """Count one request's lookup of this many full blocks."""
        with self._lock:
            self._asked_blocks += asked_blocks
            self._hit_blocks.update(lease.sources)

    def flush(self) -> None:
        """Log the lookups since the last line, if there were any."""
        with self._lock:
            asked, self._asked_blocks = self._asked_blocks, 0
            hits, self._hit_blocks = self._hit_blocks, Counter()
        if asked:
            total = hits.total()
            sources = (f", {n:,} from {name.replace('_', ' ')}" for name, n in hits.most_common())
            line = f"kvferry hit rate: {total / asked:.1%} of {asked:,} blocks{''.join(sources)}"
            log.info("%s", line)
