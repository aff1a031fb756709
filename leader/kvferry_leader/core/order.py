"""Who must wait for whom, so that transfers take effect in the order they were accepted.

A read waits for the last write of each of its blocks. A write waits for that write, and for every
read since. Nothing else waits. The cost is per id, and does not grow with the claims outstanding.
"""

from __future__ import annotations

from typing import Generic, TypeVar

import numpy as np

from kvferry.validation.ids import Index

Owner = TypeVar("Owner")


class Claim(Generic[Owner]):
    """A place in line for some blocks. It is granted when it has no blockers."""

    __slots__ = ("_reads", "blockers", "followers", "owner", "writes")

    def __init__(self, owner: Owner, writes: bool) -> None:
        self.owner: Owner | None = owner  # None once released
        self.writes = writes
        # Dicts, not sets: their order does not depend on addresses, so a run can be replayed.
        self.blockers: dict[Claim[Owner], None] = {}
        self.followers: list[Claim[Owner]] = []
        self._reads: list[_History[Owner]] = []

    def wait_for(self, other: Claim[Owner] | None) -> None:
        if other is not None and other.owner is not None and other not in self.blockers:
            self.blockers[other] = None
            other.followers.append(self)

    def release(self) -> list[Owner]:
        """Leave the line, and return the owners of the claims that this grants.

        A read may leave at any time. A write only once granted: those behind it count on that.
        """
        assert not (self.writes and self.blockers)
        granted = []
        for follower in self.followers:
            if follower.owner is not None:
                del follower.blockers[self]
                if not follower.blockers:
                    granted.append(follower.owner)
        self.owner = None
        for history in self._reads:
            history.earlier = _current(history.earlier)
        self.blockers.clear()
        self.followers.clear()
        self._reads.clear()
        return granted


class _History(Generic[Owner]):
    """The latest claim on some blocks; for a read, linked to those before it back to a write.

    Blocks with the same history share one of these, so the common case has one per claim.
    """

    __slots__ = ("claim", "earlier", "write")

    def __init__(self, claim: Claim[Owner], earlier: _History[Owner] | None = None) -> None:
        self.claim = claim
        self.earlier = earlier
        self.write: Claim[Owner] | None = earlier.write if earlier else None
        if claim.writes:
            self.write = claim


def _current(history: _History[Owner] | None) -> _History[Owner] | None:
    while history is not None and history.claim.owner is None:
        history = history.earlier
    return history


class BlockOrder(Generic[Owner]):
    """The lines for the blocks of one pool."""

    def __init__(self) -> None:
        self._latest = np.empty(0, object)

    def grow(self, blocks: int) -> None:
        before, self._latest = self._latest, np.empty(blocks, object)
        self._latest[: len(before)] = before

    def read(self, ids: Index, owner: Owner) -> Claim[Owner]:
        claim = Claim(owner, writes=False)
        found = self._latest[ids].tolist()
        extended: dict[_History[Owner] | None, _History[Owner]] = {}
        replacement = {}
        for history in dict.fromkeys(found):
            earlier = _current(history)
            if earlier not in extended:
                extended[earlier] = _History(claim, earlier)
                claim.wait_for(extended[earlier].write)
            replacement[history] = extended[earlier]
        claim._reads += extended.values()
        if len(extended) == 1:
            self._latest[ids] = claim._reads[0]
        else:
            self._latest[ids] = np.fromiter(map(replacement.get, found), object, len(found))
        return claim

    def write(self, ids: Index, owner: Owner) -> Claim[Owner]:
        claim = Claim(owner, writes=True)
        seen = set()
        for history in dict.fromkeys(self._latest[ids].tolist()):
            while history is not None and history not in seen:
                seen.add(history)
                claim.wait_for(history.claim)
                history = history.earlier
        self._latest[ids] = _History(claim)
        return claim
