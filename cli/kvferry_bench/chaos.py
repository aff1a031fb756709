"""Kills and freezes real daemons under load. Anything that breaks a promise raises."""

import contextlib
import os
import random
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import track

from kvferry import Blocks, Client, GroupState, KvferryError, shared_array
from kvferry_bench.footprint import (
    SPARE_DESCRIPTORS,
    Footprint,
    by_quarter,
    check_flat,
    footprint_of,
)
from kvferry_bench.settings import BenchSettings
from kvferry_bench.workloads.by_id import ENGINE, Workload
from kvferry_bench.workloads.caching import CacheWorkload
from kvferry_bench.workloads.crossing import PeerWorkload
from kvferry_bench.workloads.ledger import BrokenPromise, Ledger
from kvferry_engine.local_cluster import Daemon, LocalCluster

# With one rank, no other can outvote what its files say.
_RANKS = {"pair": 2, "single": 1, "twin": 1}
_SENDERS = {"single": "twin", "twin": "single"}  # by receiver
_POOLS = "device", "host", "disk"
_BLOCK_BYTES = 96 << 10
_POOL_BYTES = 64 * _BLOCK_BYTES
_ENGINE_BLOCKS = 8
_SILENCE_LIMIT_S = 1.0
_PATIENCE_S = 60
_EVERYDAY_OUTCOMES = {"ok", "hit", "crossed", "prefilled"}
_EVERYDAY_OUTCOMES |= {"block_empty", "cancelled", "dependency_failed"}
_PEER_DESCRIPTORS = 24  # up to four connections each way are kept, each with its stage


@dataclass
class Survived:
    seed: int
    faults: Counter[str]
    outcomes: Counter[str]
    checked_bytes: int
    footprints: dict[str, list[Footprint]]  # in a soak: by process, for each quarter of it


class _Soak:
    """Some processes are frozen and never killed, so that they have the time to grow."""

    def __init__(self, cluster: LocalCluster, seconds: float) -> None:
        assert cluster.leader is not None
        of_pair, _, single, _ = cluster.workers
        self.spared = cluster.leader, of_pair, single
        names = "the leader", "a worker of a pair", "a worker with a data port"
        self._pids = {name: daemon.pid for name, daemon in zip(names, self.spared, strict=True)}
        self._pids["the client"] = os.getpid()
        self._samples: dict[str, list[Footprint]] = {name: [] for name in self._pids}
        self._seconds = seconds

    def blows(self) -> Iterator[int]:
        """Takes a sample whenever the cluster has recovered from one."""
        end = time.monotonic() + self._seconds
        while time.monotonic() < end or len(self._samples["the client"]) < 4:
            yield 2
            for name, pid in self._pids.items():
                self._samples[name].append(footprint_of(pid))

    def check(self) -> dict[str, list[Footprint]]:
        footprints = {name: by_quarter(samples) for name, samples in self._samples.items()}
        for name, quarters in footprints.items():
            check_flat(name, quarters, self._seconds)
        return footprints


class _Load:
    """One group's engine, at work on a thread."""

    def __init__(self, client: Client, group: str, seed: int) -> None:
        self.client, self.group = client, group
        self.rounds_without_failure = 0
        engine = [shared_array((_ENGINE_BLOCKS, _BLOCK_BYTES)) for _ in range(_RANKS[group])]
        for rank, memory in enumerate(engine):
            client.attach(ENGINE, memory, group=group, rank=rank)
        self.ledger = Ledger(client, client.wait_ready(group), _PATIENCE_S)
        self._by_id = Workload(self.ledger, seed, engine, lasting_pools=["disk"], cancels=0.2)
        self._caching = CacheWorkload(self.ledger, "chaos", seed, resets=0.01)
        self._workloads: list[Workload | CacheWorkload | PeerWorkload] = [
            self._by_id,
            self._caching,
        ]
        if sender := _SENDERS.get(group):
            sources, targets = (dict.fromkeys(_POOLS, range(n, n + 8)) for n in (0, 8))
            self._workloads.append(PeerWorkload(self.ledger, sender, sources, targets, seed))

    def run(self, stopping: threading.Event) -> None:
        outcomes = self.ledger.outcomes
        while not stopping.is_set():
            before = outcomes.copy()
            for workload in self._workloads:
                workload.run_round()
            if set(outcomes - before) <= _EVERYDAY_OUTCOMES:
                self.rounds_without_failure += 1
            else:  # look at everything before it is overwritten
                self._wait_ready()
                self._by_id.check_all()

    def _wait_ready(self) -> GroupState:
        try:
            return self.client.wait_ready(self.group, _PATIENCE_S)
        except KvferryError as error:
            raise BrokenPromise(f"the cluster did not recover by itself: {error}") from None

    def _is_drained(self) -> bool:
        state = self._wait_ready()
        if state.cache is None or state.cache.leases or state.cache.backlog:
            return False
        pinned = any(tier.pinned for tier in state.cache.tiers.values())
        return not (pinned or state.waiting or state.running or state.unsettled or state.offers)

    def check_drained(self) -> None:
        """Whatever it holds is right, nothing is held, and every block can be used."""
        self._by_id.check_all()
        _wait_until(self._is_drained, f"group {self.group} has transfers, leases or pins left")
        state = self._wait_ready()
        assert state.cache is not None
        self._caching.check_room(state.cache.tiers["host"].capacity)
        for pool in state.pools.values():
            tier = state.cache.tiers.get(pool.name)
            ids = range(pool.capacity - (tier.capacity if tier else 0))
            data = [bytes(len(ids) * _BLOCK_BYTES)] * state.ranks
            try:
                self.client.write(Blocks(pool.name, ids, self.group), data)
            except KvferryError as error:
                raise BrokenPromise(f"blocks of {pool.name} stay out of use: {error}") from None


def run(settings: BenchSettings) -> Survived:
    seed = secrets.randbits(32) if settings.seed is None else settings.seed
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(settings.scratch_folder()))
        cluster = LocalCluster(silence_limit=_SILENCE_LIMIT_S, log_level="error")
        stack.enter_context(cluster)
        loads: list[_Load] = []
        for group, ranks in _RANKS.items():
            sizes = {f"{pool}_size": _POOL_BYTES for pool in _POOLS}
            places = {"disk_dir": folder / "disk", "socket_dir": folder / "sockets"}
            own = {"block_bytes": _BLOCK_BYTES, "segments": 6, "copy_threads": 2, **sizes, **places}
            own["peer_listen"] = "127.0.0.1:0" if group in _SENDERS else None
            workers = cluster.add_group(ranks, group=group, log_level="error", **own)
            client = stack.enter_context(Client(cluster.address))
            loads.append(_Load(client, group, seed + len(loads)))
            for worker, state in zip(workers, loads[-1].ledger.group.workers.values(), strict=True):
                worker.settings["peer_listen"] = state.peer_address or None  # for its restarts
        before = _descriptors(cluster)
        soak = _Soak(cluster, settings.soak) if settings.soak else None
        pairs = [min(2, settings.faults - first) for first in range(0, settings.faults, 2)]
        blows, spared = (soak.blows(), soak.spared) if soak else (pairs, ())
        try:
            faults = _wreak_havoc(cluster, loads, blows, spared, random.Random(seed))
            footprints = soak.check() if soak else {}
            for load in loads:
                load.check_drained()
            _check_leaks(cluster, folder, before)
        except BrokenPromise as broken:
            raise BrokenPromise(f"{broken} (seed {seed})") from None
    outcomes = sum((load.ledger.outcomes for load in loads), Counter[str]())
    checked_bytes = sum(load.ledger.checked_bytes for load in loads)
    return Survived(seed, faults, outcomes, checked_bytes, footprints)


def _wreak_havoc(
    cluster: LocalCluster,
    loads: list[_Load],
    blows: Iterable[int],
    spared: Container[Daemon],
    rng: random.Random,
) -> Counter[str]:
    """A blow is one fault or two: at once, or the second before the cluster is over the first."""
    faults: Counter[str] = Counter()
    stopping, terminal = threading.Event(), Console(stderr=True)
    with ThreadPoolExecutor(len(loads)) as threads:
        running = [threads.submit(load.run, stopping) for load in loads]
        try:
            for victims in track(blows, "", console=terminal, disable=not terminal.is_terminal):
                for together in rng.choice([[victims], [1] * victims, [1] * victims]):
                    time.sleep(rng.uniform(0, 0.2))
                    faults.update(_strike(rng.sample(cluster.daemons, together), spared, rng))
                _await_recovery(cluster, loads, running)
        finally:
            stopping.set()
    for future in running:
        future.result()
    return faults


def _strike(victims: list[Daemon], spared: Container[Daemon], rng: random.Random) -> list[str]:
    killed = [daemon for daemon in victims if rng.random() < 0.5 and daemon not in spared]
    for daemon in victims:
        _check_alive(daemon)
        if daemon in killed:
            daemon.kill()
        else:
            daemon.freeze()
    if killed != victims:
        time.sleep(rng.uniform(0, 2 * _SILENCE_LIMIT_S))
    for daemon in victims:
        if daemon in killed:
            daemon.start()
        else:
            daemon.thaw()
    for daemon in killed:
        daemon.wait_ready(_PATIENCE_S)
    return [f"{'kills' if d in killed else 'freezes'} of a {d.command}" for d in victims]


def _await_recovery(cluster: LocalCluster, loads: list[_Load], running: list[Future[None]]) -> None:
    goals = [load.rounds_without_failure + 2 for load in loads]

    def recovered() -> bool:
        for future in running:
            if future.done():
                future.result()
        for daemon in cluster.daemons:
            _check_alive(daemon)
        return all(x.rounds_without_failure >= n for x, n in zip(loads, goals, strict=True))

    _wait_until(recovered, "the cluster did not recover by itself")


def _check_leaks(cluster: LocalCluster, folder: Path, descriptors_before: list[int]) -> None:
    kept = [0, *(_PEER_DESCRIPTORS * bool(d.settings.get("peer_listen")) for d in cluster.daemons)]

    def descriptors_are_flat() -> bool:
        rows = zip(_descriptors(cluster), descriptors_before, kept, strict=True)
        return all(now <= before + more + SPARE_DESCRIPTORS for now, before, more in rows)

    _wait_until(descriptors_are_flat, "file descriptors have leaked")
    workers = len(cluster.workers)
    if len(list((folder / "sockets").iterdir())) > workers:
        raise BrokenPromise("dead workers' sockets have piled up")
    if sum(file.stat().st_size for file in (folder / "disk").iterdir()) > workers * _POOL_BYTES:
        raise BrokenPromise("the disk pools have outgrown their size")


def _wait_until(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise BrokenPromise(failure)
        time.sleep(0.01)


def _check_alive(daemon: Daemon) -> None:
    if (status := daemon.process.poll()) is not None:
        raise BrokenPromise(f"a {daemon.command} exited by itself, with status {status}")


def _descriptors(cluster: LocalCluster) -> list[int]:
    pids = os.getpid(), *(daemon.pid for daemon in cluster.daemons)
    return [footprint_of(pid).descriptors for pid in pids]
