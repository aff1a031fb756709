"""A soak test: a chaos run that lasts a given time, and watches a few processes for growth."""

import os
import time
from collections.abc import Iterator

from kvferry_bench.chaos.faults import MAX_FAULTS_PER_BURST
from kvferry_bench.chaos.leaks import check_no_growth, count_peers, medians_by_quarter
from kvferry_bench.footprint import Footprint, footprint_of
from kvferry_engine.local_cluster import LocalCluster

_MIN_SAMPLES = 4  # Each quarter of the run needs one.


class Soak:
    """Samples the footprints of the leader, two workers and this process between faults.

    The sampled daemons are `never_killed`, only frozen, so that a leak has time to show.
    """

    def __init__(self, cluster: LocalCluster, duration_s: float) -> None:
        assert cluster.leader is not None
        pair_worker, _, single_worker, _ = cluster.workers
        self.never_killed = cluster.leader, pair_worker, single_worker
        daemons = {
            "the leader": cluster.leader,
            "a worker of a pair": pair_worker,
            "a worker that is alone": single_worker,
        }
        self._pids = {name: each.pid for name, each in daemons.items()}
        self._pids["the client"] = os.getpid()
        self._peers = {name: count_peers(each, cluster) for name, each in daemons.items()}
        self._samples: dict[str, list[Footprint]] = {process: [] for process in self._pids}
        self._duration_s = duration_s

    def burst_sizes(self) -> Iterator[int]:
        """Yield the sizes of bursts of faults until the time is up, and sample after each burst.

        The caller asks for the next size only once the cluster has recovered.
        """
        end = time.monotonic() + self._duration_s
        while time.monotonic() < end or len(self._samples["the client"]) < _MIN_SAMPLES:
            yield MAX_FAULTS_PER_BURST
            for process, pid in self._pids.items():
                self._samples[process].append(footprint_of(pid))

    def check_footprints(self) -> dict[str, list[Footprint]]:
        """Check that no process grew, and return each one's median footprint by quarter."""
        footprints = {name: medians_by_quarter(samples) for name, samples in self._samples.items()}
        for process, quarters in footprints.items():
            check_no_growth(process, quarters, self._duration_s, self._peers.get(process, 0))
        return footprints
