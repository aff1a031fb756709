"""Publishes every group's KV events, in short time slices on the leader's event loop."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from collections import deque
from collections.abc import Callable

import zmq

from kvferry.daemon.access import is_loopback
from kvferry.daemon.monitoring import Page, current_request
from kvferry.daemon.network import listen
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort, parse_ip
from kvferry.validation import limits
from kvferry_leader.core.leader import Leader
from kvferry_leader.monitoring.events.channel import Channel
from kvferry_leader.monitoring.events.folder import Folder, default_path
from kvferry_leader.monitoring.events.ports import ANY_PORTS, Ports
from kvferry_leader.monitoring.events.token_saver import TokenSaver, delete_tokens
from kvferry_leader.monitoring.metrics import EventCounts
from kvferry_leader.settings import LeaderSettings

log = logging.getLogger("kvferry.leader")

_BATCH_INTERVAL_S = 0.025  # The changes within one interval share a batch.
_SLICE_S = 0.002  # The publisher works for about this long, and then pauses for as long.
_BIND_RETRY_S = 5.0
_LAST_SAVE_TIMEOUT_S = 1.0
_PORTS_FILE, _PORTS_DRAFT = "ports.json", "ports.json.new"
_MAX_PORTS_FILE_BYTES = 1 << 16


@dataclasses.dataclass
class _GroupEvents:
    """What the publisher has for one group."""

    channel: Channel
    last_seen_at: float
    saver: TokenSaver | None = None
    saving: asyncio.Task[None] | None = None


class Publisher:
    """Owns a channel for each group that is in the cluster, was lately, or has been listed.

    The groups that the last leader had get theirs at once. So if one of them never comes back, its
    routers are still told that it has no blocks.
    """

    def __init__(
        self, core: Leader, address: HostPort, listed_groups: list[str], folder: Folder | None
    ) -> None:
        """Make the core produce events. Raises StartupError if the address cannot be bound."""
        probe, self._address = listen(address, "publish KV events")
        with probe:
            self._ip: str = probe.getsockname()[0]
        self._core, self._any_port = core, not address.port
        self._folder, self._listed = folder, listed_groups
        self._ports = Ports(address.port, listed_groups, _read_saved_ports(folder))
        self._ports_changed = asyncio.Event()
        self._groups: dict[str, _GroupEvents] = {}
        self._retry_at: dict[str, float] = {}  # These groups' ports could not be bound.
        self._page_lock = asyncio.Lock()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        core.caches.enable_feeds()
        for group in dict.fromkeys([*self._listed, *self._ports.by_group]):
            self._open(group)

    def close(self) -> None:
        self._context.destroy(linger=0)

    async def run(self) -> None:
        """Publish, answer replays and save tokens, until cancelled."""
        due: deque[Channel] = deque()
        next_batch_at = 0.0
        async with asyncio.TaskGroup() as tasks:
            if self._folder:
                tasks.create_task(self._save_ports(self._folder))
            while True:
                started_at = time.monotonic()
                if started_at >= next_batch_at:
                    next_batch_at = started_at + _BATCH_INTERVAL_S
                    self._follow_groups(tasks, started_at)
                    # Channels that are still due keep their places, so that none is starved.
                    channels = dict.fromkeys(each.channel for each in self._groups.values())
                    due = deque(dict.fromkeys(c for c in due if c in channels) | channels)
                while due and time.monotonic() < started_at + _SLICE_S:
                    if (channel := due.popleft()).step():
                        due.append(channel)
                await asyncio.sleep(_SLICE_S if due else max(next_batch_at - time.monotonic(), 0))

    async def wait_until_saved(self) -> None:
        """Give the last tokens a moment to reach their files, before the leader exits."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_TIMEOUT_S):
                while any(g.saver and g.saver.unsaved_blocks for g in self._groups.values()):
                    await asyncio.sleep(_BATCH_INTERVAL_S)

    def endpoints_page(self) -> Page:
        """Return the /kv-events page, which tells where each group's events are."""
        host = self._address.host
        if self._address.on_every_interface:
            host = str(parse_ip(current_request.get().server_host))
        endpoints = {
            name: {
                "endpoint": f"tcp://{HostPort(host, each.channel.ports.events)}",
                "replay_endpoint": f"tcp://{HostPort(host, each.channel.ports.replay)}",
                "topic": each.channel.topic,
            }
            for name, each in sorted(self._groups.items())
        }
        return Page(json.dumps(endpoints).encode(), content_type="application/json")

    def counts(self) -> dict[str, EventCounts]:
        """Return each group's values for the metrics."""
        by_group = {name: dataclasses.replace(g.channel.counts) for name, g in self._groups.items()}
        for name, counts in by_group.items():
            if feed := self._core.caches.feeds.get(name):
                saver = self._groups[name].saver
                counts.known_blocks = feed.blocks_with_tokens
                counts.unknown_blocks = feed.blocks_without_tokens
                counts.unsaved_blocks = saver.unsaved_blocks if saver else counts.known_blocks
        return by_group

    def _follow_groups(self, tasks: asyncio.TaskGroup, now: float) -> None:
        """Open and close channels as groups come and go, and give each its group's feed."""
        wanted = dict.fromkeys([*self._listed, *self._core.cluster.groups])
        self._retry_at = {name: at for name, at in self._retry_at.items() if at > now}
        for name in wanted:
            if name not in self._groups and name not in self._retry_at:
                self._open(name)
                break  # Binding takes a while, so the other groups wait for later calls.
        for name, each in list(self._groups.items()):
            if (feed := self._core.caches.feeds.get(name)) is not each.channel.feed:
                self._stop_saving(name, each)
                each.channel.follow(feed)
                if feed and self._folder:
                    each.saver = TokenSaver(self._folder, name, feed, self._page_lock)
                    each.saving = tasks.create_task(each.saver.run())
            if each.saver:
                each.saver.wake()
            if name in wanted:
                each.last_seen_at = now
            elif now - each.last_seen_at >= limits.PRESUMED_DEAD_AFTER_S:
                self._groups.pop(name).channel.close()
                if self._folder:
                    delete_tokens(self._folder, name)

    def _stop_saving(self, name: str, group: _GroupEvents) -> None:
        if group.saving and self._folder:
            group.saving.cancel()
            delete_tokens(self._folder, name)
        group.saver = group.saving = None

    def _open(self, name: str) -> None:
        """Give a group its channel, or else log why not and try again later."""
        ports = self._ports.choose(name, self._groups)
        why = "every port is in use by another group"
        if ports:
            try:
                channel = Channel(self._context, self._ip, ports, name)
            except zmq.ZMQError as error:
                why = f"ports {ports.events} and {ports.replay}: {error.strerror}"
                if self._any_port and ports != ANY_PORTS:  # The last leader had these ports.
                    del self._ports.by_group[name]
            else:
                self._groups[name] = _GroupEvents(channel, time.monotonic())
                self._ports.by_group[name] = channel.ports
                self._ports_changed.set()
                log.info("publishing KV events", extra={"group": name, **channel.ports._asdict()})
                return
        self._retry_at[name] = time.monotonic() + _BIND_RETRY_S
        log.error(f"cannot publish the KV events of group {name}: {why}", extra={"group": name})

    async def _save_ports(self, folder: Folder) -> None:
        while True:
            await self._ports_changed.wait()
            self._ports_changed.clear()
            try:
                folder.delete_soon(_PORTS_DRAFT)
                await folder.append(_PORTS_DRAFT, self._ports.encode())
                await folder.rename(_PORTS_DRAFT, _PORTS_FILE)
            except OSError as error:
                log.warning(
                    f"cannot save the ports of KV events in {folder.path}: {error.strerror}. The"
                    " next leader may give a group other ports, unless --kv-events-groups lists it"
                )


def prepare_publishers(
    address: HostPort, settings: LeaderSettings
) -> Callable[[Leader], Publisher]:
    """Check the settings, lock the folder, and return a function that opens a term's publisher.

    A process calls this once, since it keeps the folder for all its terms. Raises StartupError.
    """
    if not (settings.insecure or is_loopback(address.host)):
        raise StartupError(
            f"--kv-events {address} discloses prompts beyond this machine, and neither a token"
            " nor TLS protects it. Restrict who can reach its ports, and add --insecure"
        )
    folder = None  # With port 0, nothing would tell the next leader which folder was this one's.
    if settings.kv_events_dir:
        folder = Folder(settings.kv_events_dir, must_be_private=False)
    elif address.port:
        folder = Folder(default_path(address.port), must_be_private=True)
    listed_groups = settings.kv_events_groups.split(",") if settings.kv_events_groups else []
    return lambda core: Publisher(core, address, listed_groups, folder)


def _read_saved_ports(folder: Folder | None) -> bytes:
    try:
        return folder.read_now(_PORTS_FILE, 0, _MAX_PORTS_FILE_BYTES) if folder else b""
    except OSError:
        return b""
