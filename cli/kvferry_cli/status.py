"""`kvferry status`: shows the cluster's state, once or continuously."""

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
from kvferry_cli.connection import ClientSettings
from kvferry_cli.output import OutputSettings, console, print_json
from kvferry_cli.status_view import render

_TIMEOUT_S = 2


class StatusSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry status`."""

    watch: bool = Field(False, description="Refresh until Ctrl-C, and show rates, not totals.")
    interval: float = Field(1, ge=0.1, description="With --watch: seconds between refreshes.")


def run(settings: StatusSettings) -> None:
    """Show the cluster's groups, traffic, latency, failures, pool usage and workers."""
    interrupt_on_signals()
    settings = settings.or_private_leader()
    with contextlib.suppress(KeyboardInterrupt), settings.client() as client:
        if settings.watch:
            _watch(client, settings)
        elif settings.as_json:
            print_json(_json_document(client.state(timeout=_TIMEOUT_S)))
        else:
            console.print(render(settings.leader, client.state(timeout=_TIMEOUT_S)))


def _json_document(state: ClusterState) -> dict[str, object]:
    # The epoch is a 64-bit integer, which many JSON parsers would round.
    return asdict(state) | {"epoch": str(state.epoch)}


def _watch(client: Client, settings: StatusSettings) -> None:
    """Print each state as a line of JSON, redraw it in a terminal, or append it to a pipe."""
    states = _poll_states(client, settings.interval)
    if settings.as_json:
        for state in states:
            if isinstance(state, LeaderLost):
                document: dict[str, object] = {"error": str(state)}
            else:
                document = _json_document(state)
            print(json.dumps(document), flush=True)
    elif console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for frame in _render_frames(settings.leader, states):
                live.update(frame, refresh=True)
    else:
        for frame in _render_frames(settings.leader, states):
            console.print(frame, "")


def _poll_states(client: Client, interval_s: float) -> Iterator[ClusterState | LeaderLost]:
    """Yield the state at each interval, or the error while the leader is unreachable."""
    while True:
        try:
            yield client.state(timeout=_TIMEOUT_S)
        except LeaderLost as error:
            yield error
        time.sleep(interval_s)


def _render_frames(leader: str, states: Iterator[ClusterState | LeaderLost]) -> Iterator[Group]:
    previous, previous_time = None, 0.0
    for state in states:
        if isinstance(state, LeaderLost):
            yield Group(Text(printable(f"leader {leader} is down: {state}"), "red"))
            continue
        now = time.monotonic()
        # A restarted leader has a new epoch, and its counters start from zero.
        same_leader = previous and previous.epoch == state.epoch
        yield render(leader, state, previous if same_leader else None, now - previous_time)
        previous, previous_time = state, now
