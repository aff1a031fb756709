"""Decides which ports each group's KV events are published on.

A router takes all that comes from one endpoint to be about one engine. So each group has ports of
its own, and keeps them for as long as possible, also across restarts of the leader.
"""

import json
from collections.abc import Container, Sequence
from typing import NamedTuple

import msgspec

from kvferry.daemon.settings import StartupError
from kvferry.errors import KvferryError
from kvferry.validation import limits
from kvferry.validation.requests import check_name

_LAST_PORT = 65_535


class PortPair(NamedTuple):
    """One group's ports, for live events and for replays."""

    events: int
    replay: int


ANY_PORTS = PortPair(0, 0)


class _Saved(msgspec.Struct):
    """The content of the file in which a leader leaves its ports for the next."""

    first_port: int
    groups: dict[str, PortPair]


class Ports:
    """Owns the ports of up to `limits.GROUPS` groups. No two groups have the same."""

    def __init__(self, first_port: int, listed: Sequence[str], saved: bytes) -> None:
        """The `listed` groups take the first pairs, and others keep those that were `saved`.

        With a `first_port` of 0, the kernel chooses the ports.
        """
        self._first_port = first_port
        end = min(first_port + 2 * limits.GROUPS.maximum, _LAST_PORT)
        self._pairs = [PortPair(p, p + 1) for p in range(first_port, end, 2)] if first_port else []
        if first_port and len(self._pairs) < max(len(listed), 1):
            raise StartupError(
                f"--kv-events needs two ports for each group, and there are too few from"
                f" {first_port} up. Give a lower port"
            )
        self.by_group = dict(zip(listed, self._pairs, strict=False))  # The oldest comes first.
        for group, pair in _decode(saved, first_port).items():
            if group not in self.by_group and pair not in self.by_group.values():
                self.by_group[group] = pair

    def choose(self, group: str, in_use: Container[str]) -> PortPair | None:
        """Return the ports that a group should bind, or None if all are `in_use` by others.

        Ports that another group has had are taken last, since a router may still be reading them.
        """
        if group in self.by_group:
            return self.by_group[group]
        if len(self.by_group) >= (len(self._pairs) or limits.GROUPS.maximum):
            oldest = next((name for name in self.by_group if name not in in_use), None)
            if oldest is None:
                return None
            del self.by_group[oldest]
        taken = set(self.by_group.values())
        return next((pair for pair in self._pairs if pair not in taken), ANY_PORTS)

    def encode(self) -> bytes:
        return json.dumps({"first_port": self._first_port, "groups": self.by_group}).encode()


def _decode(saved: bytes, first_port: int) -> dict[str, PortPair]:
    """Return an earlier leader's ports, or none if they are damaged or for another address."""
    try:
        earlier = msgspec.json.decode(saved, type=_Saved)
        groups = {check_name(name, "group"): pair for name, pair in earlier.groups.items()}
    except (msgspec.DecodeError, KvferryError):
        return {}
    return groups if earlier.first_port == first_port else {}
