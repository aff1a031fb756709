"""The error that a benchmark, workload or chaos run raises when kvferry misbehaves."""


class CheckFailed(Exception):
    """The cluster violated one of its guarantees, for example by returning wrong bytes.

    This is not a `KvferryError`. Workloads expect those during faults and only count them, whereas
    this error means that kvferry has a bug, and ends the run.
    """
