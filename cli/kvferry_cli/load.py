"""`kvferry load`: keeps a running cluster busy with workloads that verify their bytes."""

import contextlib
import math
import random
import secrets
import time
from collections import Counter

from pydantic import Field

from kvferry import Client, GroupNotReady, GroupState, LeaderLost, UnknownGroup, WorkerLost
from kvferry.daemon.lifecycle import interrupt_on_signals
from kvferry.daemon.settings import format_size
from kvferry_bench.workloads.block_ranges import scratch_ids
from kvferry_bench.workloads.cache import CacheWorkload
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.peers import PeerWorkload, can_pull
from kvferry_bench.workloads.transfers import TransferWorkload
from kvferry_cli.connection import ClientSettings


class LoadSettings(ClientSettings):
    """The flags of `kvferry load`."""

    duration: float | None = Field(
        None, gt=0, description="Seconds to run. Default: until interrupted."
    )
    pause: float = Field(0.05, ge=0, description="Seconds between rounds of a few dozen transfers.")
    cache: bool = Field(
        False, description="Also open a prefix cache in the last part of the pools, and use it."
    )


class _GroupWorkloads:
    """The workloads on one group. The cache workload runs only if a `cache_salt` is given."""

    def __init__(self, client: Client, group: GroupState, cache_salt: str | None) -> None:
        self.checker = Checker(client, group)
        self._workloads: list[TransferWorkload | CacheWorkload] = [TransferWorkload(self.checker)]
        if cache_salt:
            self._workloads.append(CacheWorkload(self.checker, cache_salt))

    def run_round(self, ready_groups: list[GroupState]) -> None:
        """Run a round of each workload, then pull blocks from a random compatible group."""
        for workload in self._workloads:
            workload.run_round()
        receiver = self.checker.group
        senders = [g for g in ready_groups if can_pull(receiver, g) and "device" in g.pools]
        if senders and "device" in receiver.pools:
            sender = random.choice(senders)
            source_ids = {"device": scratch_ids(sender)}
            target_ids = {"device": scratch_ids(receiver)}
            PeerWorkload(self.checker, sender.name, source_ids, target_ids).run_round()


def run(settings: LoadSettings) -> None:
    """Keep every group busy and verify the bytes. This overwrites the upper half of their pools."""
    interrupt_on_signals()
    workloads: dict[str, _GroupWorkloads] = {}
    # The groups share one salt, so that they can hit in each other's caches.
    cache_salt = secrets.token_hex(8) if settings.cache else None
    end = time.monotonic() + (settings.duration or math.inf)
    with contextlib.suppress(KeyboardInterrupt), settings.client() as client:
        while time.monotonic() < end:
            with contextlib.suppress(LeaderLost, GroupNotReady, UnknownGroup, WorkerLost):
                ready_groups = [g for g in client.state().groups.values() if g.ready and g.pools]
                for group in ready_groups:
                    if group.name not in workloads:
                        workloads[group.name] = _GroupWorkloads(client, group, cache_salt)
                    workloads[group.name].run_round(ready_groups)
            time.sleep(settings.pause)
    if not workloads:
        raise GroupNotReady(
            f"no group at {settings.leader} was ready and had pools. Check with `kvferry status`"
        )
    _print_summary([each.checker for each in workloads.values()])


def _print_summary(checkers: list[Checker]) -> None:
    outcomes = sum((checker.outcomes for checker in checkers), Counter[str]())
    verified = format_size(sum(checker.checked_bytes for checker in checkers))
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"transfers: {counts}; {verified} read back and verified")
