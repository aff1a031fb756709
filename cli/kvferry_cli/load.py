"""`kvferry load`."""

import contextlib
import math
import time
from collections import Counter

from pydantic import Field

from kvferry import GroupNotReady, LeaderLost, UnknownGroup, WorkerLost
from kvferry.daemon.lifecycle import interrupt_on_signals
from kvferry.daemon.settings import format_size
from kvferry_cli.cache_workload import CacheWorkload
from kvferry_cli.calling import CallerSettings
from kvferry_cli.workload import Ledger, Workload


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
    end = time.monotonic() + (settings.duration or math.inf)
    with contextlib.suppress(KeyboardInterrupt), settings.client() as client:
        while time.monotonic() < end:
            with contextlib.suppress(LeaderLost, GroupNotReady, UnknownGroup, WorkerLost):
                for name, group in client.state().groups.items():
                    if group.ready and group.pools:
                        if name not in workloads:
                            ledgers[name] = ledger = Ledger(client, group)
                            caching = [CacheWorkload(ledger)] if settings.cache else []
                            workloads[name] = [Workload(ledger), *caching]
                        for workload in workloads[name]:
                            workload.run_round()
            time.sleep(settings.pause)
    if not workloads:
        raise GroupNotReady(f"no group at {settings.leader} was ready, with pools")
    outcomes = sum((ledger.outcomes for ledger in ledgers.values()), Counter[str]())
    checked = format_size(sum(ledger.checked_bytes for ledger in ledgers.values()))
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"transfers: {counts}; {checked} read back and right")
