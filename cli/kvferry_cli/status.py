"""`kvferry status`."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict

from pydantic import Field
from rich.console import Group
from rich.live import Live
from rich.text import Text

from kvferry import Client, ClusterState, LeaderLost
from kvferry.daemon.lifecycle import interrupt_on_signals
from kvferry.daemon.logs import printable
from kvferry_cli.calling import CallerSettings, OutputSettings, console, print_json
from kvferry_cli.status_view import render

_TIMEOUT_S = 2


class StatusSettings(OutputSettings, CallerSettings):
    watch: bool = Field(False, description="Keep showing it, with rates, until Ctrl-C.")
    interval: float = Field(1, ge=0.1, description="With --watch: seconds between looks.")


def run(settings: StatusSettings) -> None:
    """Show what is up, what is moving, how slowly, what fails, how full, and which rank lags."""
    interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt), settings.client() as client:
        if settings.watch:
            _watch(client, settings)
        elif settings.as_json:
            print_json(_document(client.state(timeout=_TIMEOUT_S)))
        else:
            console.print(render(settings.leader, client.state(timeout=_TIMEOUT_S)))


def _document(state: ClusterState) -> dict[str, object]:
    return asdict(state) | {"epoch": str(state.epoch)}  # many readers would round such a number


def _watch(client: Client, settings: StatusSettings) -> None:
    looks = _looks(client, settings.interval)
    if settings.as_json:
        for look in looks:
            document = {"error": str(look)} if isinstance(look, LeaderLost) else _document(look)
            print(json.dumps(document), flush=True)
    elif console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for frame in _frames(settings.leader, looks):
                live.update(frame, refresh=True)
    else:
        for frame in _frames(settings.leader, looks):
            console.print(frame, "")


def _looks(client: Client, interval_s: float) -> Iterator[ClusterState | LeaderLost]:
    while True:
        try:
            yield client.state(timeout=_TIMEOUT_S)
        except LeaderLost as error:
            yield error
        time.sleep(interval_s)


def _frames(leader: str, looks: Iterator[ClusterState | LeaderLost]) -> Iterator[Group]:
    before, before_at = None, 0.0
    for look in looks:
        if isinstance(look, LeaderLost):
            yield Group(Text(printable(f"leader {leader} is down: {look}"), "red"))
            continue
        now, comparable = time.monotonic(), before and before.epoch == look.epoch
        yield render(leader, look, before if comparable else None, now - before_at)
        before, before_at = look, now
