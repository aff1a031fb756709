"""`kvferry group drain`: starts a group's drain, and shows its progress until it ends."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from pydantic import Field

from kvferry import Cancelled, Client, DrainState, GroupNotReady, LeaderLost, UnknownGroup
from kvferry.daemon.settings import GroupName
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_cli.connection import ClientSettings
from kvferry_cli.output import OutputSettings, print_json
from kvferry_cli.status_view import format_drain

_POLL_INTERVAL_S = 0.1
_PROGRESS_INTERVAL_S = 1.0
_CALL_TIMEOUT_S = 2.0


class DrainSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry group drain`."""

    group: GroupName = Field(DEFAULT_GROUP, description="The group to drain.")
    time_limit: float = Field(
        limits.DEFAULT_DRAIN_S,
        gt=0,
        le=limits.TIMEOUT_S.maximum,
        description="Seconds after which the remaining blocks are given up.",
    )
    wait: bool = Field(
        False, description="If the blocks have nowhere to go, wait for a group that can take them."
    )
    cancel: bool = Field(False, description="Stop the drain, because the group will stay.")


def run(settings: DrainSettings) -> None:
    """Copy a group's most valuable blocks to its object store or its peers, before it is stopped.

    The group goes on serving, and no alert fires when its workers leave afterwards.
    """
    with settings.client() as client:
        (_cancel if settings.cancel else _drain)(client, settings)


def _cancel(client: Client, settings: DrainSettings) -> None:
    client.cancel_drain(settings.group, timeout=_CALL_TIMEOUT_S).result()
    if settings.as_json:
        print_json({"cancelled": True})
    else:
        print(f"group {settings.group}: not drained, and expected to stay")


def _drain(client: Client, settings: DrainSettings) -> None:
    """Run a drain to its end, and print its progress or, with --json, only its outcome."""
    next_progress_at = 0.0
    for state in _follow_drain(client, settings):
        is_due = not state.running or time.monotonic() >= next_progress_at
        if is_due and not settings.as_json:
            print(f"group {settings.group}: {format_drain(state)}", flush=True)
            next_progress_at = time.monotonic() + _PROGRESS_INTERVAL_S
    if settings.as_json:
        print_json(asdict(state) | {"left_blocks": state.left_blocks})


def _follow_drain(client: Client, settings: DrainSettings) -> Iterator[DrainState]:
    """Start a drain, and yield its state until it has ended.

    A leader that restarts forgets the drain, so it is then started again for the time that is left.
    """
    group, deadline = settings.group, time.monotonic() + settings.time_limit
    start = partial(client.drain, group, wait=settings.wait, timeout=_CALL_TIMEOUT_S)
    epoch = client.state(timeout=_CALL_TIMEOUT_S).epoch
    start(time_limit=settings.time_limit).result()
    while True:
        try:
            cluster = client.state(timeout=_CALL_TIMEOUT_S)
            if state := cluster.groups[group].drain if group in cluster.groups else None:
                yield state
                if not state.running:
                    return
            elif cluster.epoch == epoch:
                raise Cancelled(f"the drain of group {group} was cancelled, or a worker rejoined")
            else:
                time_left_s = max(deadline - time.monotonic(), _POLL_INTERVAL_S)
                start(time_limit=time_left_s).result()
                epoch = cluster.epoch
        except (LeaderLost, UnknownGroup, GroupNotReady):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_POLL_INTERVAL_S)
