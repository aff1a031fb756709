"""`kvferry load`."""

import contextlib
import math
import random
import secrets
import time
from collections import Counter

from pydantic import Field

from kvferry import GroupNotReady, GroupState, LeaderLost, UnknownGroup, WorkerLost
from kvferry.daemon.lifecycle import interrupt_on_signals
from kvferry.daemon.settings import format_size
from kvferry_bench.workloads.by_id import Workload
from kvferry_bench.workloads.caching import CacheWorkload
from kvferry_bench.workloads.crossing import PeerWorkload, can_pull
from kvferry_bench.workloads.ledger import Ledger
from kvferry_bench.workloads.places import scratch_ids
from kvferry_cli.calling import CallerSettings


class LoadSettings(CallerSettings):
    duration: float | None = Field(None, gt=0, description="Seconds to run; by default, for ever.")
    pause: float = Field(0.05, ge=0, description="Seconds between rounds of a few dozen transfers.")
    cache: bool = Field(
        False, description="Also hand the ends of the pools to a cache, and use it."
    )


def run(settings: LoadSettings) -> None:
    """Keep every group busy, and check the bytes. It overwrites the upper half of their pools."""
    interrupt_on_signals()
    ledgers: dict[str, Ledger] = {}
    workloads: dict[str, list[Workload | CacheWorkload]] = {}
    salt = secrets.token_hex(8) if settings.cache else None
    end = time.monotonic() + (settings.duration or math.inf)
    with contextlib.suppress(KeyboardInterrupt), settings.client() as client:
        while time.monotonic() < end:
            with contextlib.suppress(LeaderLost, GroupNotReady, UnknownGroup, WorkerLost):
                groups = [g for g in client.state().groups.values() if g.ready and g.pools]
                for group in groups:
                    if group.name not in ledgers:
                        workloads[group.name] = _alone(ledger := Ledger(client, group), salt)
                        ledgers[group.name] = ledger
                    for workload in workloads[group.name]:
                        workload.run_round()
                    _pull_from_another(ledgers[group.name], groups)
            time.sleep(settings.pause)
    if not workloads:
        raise GroupNotReady(f"no group at {settings.leader} was ready, with pools")
    outcomes = sum((ledger.outcomes for ledger in ledgers.values()), Counter[str]())
    checked = format_size(sum(ledger.checked_bytes for ledger in ledgers.values()))
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"transfers: {counts}; {checked} read back and right")


def _alone(ledger: Ledger, salt: str | None) -> list[Workload | CacheWorkload]:
    return [Workload(ledger), CacheWorkload(ledger, salt)] if salt else [Workload(ledger)]


def _pull_from_another(ledger: Ledger, groups: list[GroupState]) -> None:
    senders = [g for g in groups if can_pull(ledger.group, g) and "device" in g.pools]
    if senders and "device" in ledger.group.pools:
        sender = random.choice(senders)
        sources, targets = ({"device": scratch_ids(group)} for group in (sender, ledger.group))
        PeerWorkload(ledger, sender.name, sources, targets).run_round()
