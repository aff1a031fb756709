"""Injects faults: kills and restarts daemons, or freezes and resumes them."""

import random
import threading
import time
from collections import Counter
from collections.abc import Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from rich.console import Console
from rich.progress import track

from kvferry_bench.chaos.cluster import HEARTBEAT_TIMEOUT_S, RECOVERY_TIMEOUT_S, wait_until
from kvferry_bench.chaos.load import GroupLoad
from kvferry_bench.errors import CheckFailed
from kvferry_engine.local_cluster import Daemon, LocalCluster

MAX_FAULTS_PER_BURST = 2


def inject_under_load(
    cluster: LocalCluster,
    loads: list[GroupLoad],
    burst_sizes: Iterable[int],
    never_killed: Container[Daemon],
    rng: random.Random,
) -> Counter[str]:
    """Run the loads, inject bursts of faults, and return how many faults there were of each kind.

    The faults of a burst come all at once in a third of the cases. Otherwise they come one after
    another, without a wait for recovery between them. The cluster must recover after each burst.
    """
    faults: Counter[str] = Counter()
    stopping, stderr = threading.Event(), Console(stderr=True)
    with ThreadPoolExecutor(len(loads)) as executor:
        running_loads = [executor.submit(load.run, stopping) for load in loads]
        try:
            for size in track(burst_sizes, "", console=stderr, disable=not stderr.is_terminal):
                all_at_once, one_by_one = [size], [1] * size
                for count in rng.choice([all_at_once, one_by_one, one_by_one]):
                    time.sleep(rng.uniform(0, 0.2))
                    victims = rng.sample(cluster.daemons, count)
                    faults.update(_kill_or_freeze(victims, never_killed, rng))
                _wait_for_recovery(cluster, loads, running_loads)
        finally:
            stopping.set()
    for future in running_loads:
        future.result()
    return faults


def _kill_or_freeze(
    victims: list[Daemon], never_killed: Container[Daemon], rng: random.Random
) -> list[str]:
    """Kill or freeze each victim, bring them all back, and return the kind of each fault."""
    killed = [daemon for daemon in victims if rng.random() < 0.5 and daemon not in never_killed]
    for daemon in victims:
        _check_alive(daemon)
        if daemon in killed:
            daemon.kill()
        else:
            daemon.freeze()
    if killed != victims:
        # About half of the freezes outlast the heartbeat timeout.
        time.sleep(rng.uniform(0, 2 * HEARTBEAT_TIMEOUT_S))
    for daemon in victims:
        if daemon in killed:
            daemon.start()
        else:
            daemon.thaw()
    for daemon in killed:
        daemon.wait_ready(RECOVERY_TIMEOUT_S)
    return [f"{'kills' if d in killed else 'freezes'} of a {d.command}" for d in victims]


def _wait_for_recovery(
    cluster: LocalCluster, loads: list[GroupLoad], running_loads: list[Future[None]]
) -> None:
    # The first round to finish may have begun before the fault, so each load must finish two.
    progress = [(load, load.healthy_rounds + 2) for load in loads]

    def has_recovered() -> bool:
        for future in running_loads:
            if future.done():
                future.result()  # A load ends early only with an error, which this raises.
        for daemon in cluster.daemons:
            _check_alive(daemon)
        return all(load.healthy_rounds >= target for load, target in progress)

    try:
        wait_until(has_recovered, "the cluster has not recovered by itself")
    except CheckFailed as failure:
        troubles = (load.last_trouble for load, target in progress if load.healthy_rounds < target)
        raise CheckFailed("; ".join([str(failure), *troubles])) from None


def _check_alive(daemon: Daemon) -> None:
    status = daemon.process.poll()
    if status is not None:
        raise CheckFailed(f"a {daemon.command} exited by itself, with status {status}")
