"""Decides which ranks keep one copy of replicated KV between them, and checks that they agree.

Latent KV is the same on every tensor-parallel rank, and so are heads that several ranks hold. If
eight such ranks share a machine, each keeps an eighth of every block, its *stripe*, in its host and
disk pools. A store copies only that stripe. For a load, each rank pulls all eight stripes over the
machine's local sockets. Labels work as for any other block: it is valid if all ranks have it.
"""

from collections.abc import Mapping, Sequence

from kvferry.errors import FormatMismatch
from kvferry.types.shards import Shard
from kvferry_leader.core.cluster.worker_session import WorkerSession

_CURE = "Start them with the same --stripe-width, and with --disk-reset if they have disk pools"


def choose_stripe_ranks(
    worker: WorkerSession, replicas: Sequence[int], workers: Mapping[int, WorkerSession]
) -> Sequence[int]:
    """Return the ranks among `replicas` that share blocks with a worker that has no pools yet.

    Ranks that have pools cannot change. So the worker joins those that already count on it, and
    leaves out those that do not, such as ranks whose disks hold whole blocks.
    """
    for other in workers.values():
        if worker.rank in other.stripe_ranks:
            return other.stripe_ranks
    ranks = [
        rank
        for rank in replicas
        if not workers[rank].block_bytes and _can_share(worker, workers[rank])
    ]
    return ranks if len(ranks) > 1 else ()


def check_stripes(
    worker: WorkerSession,
    stripe_ranks: tuple[int, ...],
    block_bytes: int,
    shards: tuple[Shard, ...],
    workers: Mapping[int, WorkerSession],
) -> None:
    """Raise FormatMismatch if a worker's new pools contradict those of its group's other ranks."""
    for other in workers.values():
        if other is worker or not (other.rank in stripe_ranks or worker.rank in other.stripe_ranks):
            continue
        both = f"ranks {worker.rank} and {other.rank} of group {worker.group_name}"
        if not _can_share(worker, other):
            why = f"{both} hold stripes of the same blocks, but are not on one machine. {_CURE}"
        elif not (block_bytes and other.block_bytes):
            continue
        elif stripe_ranks != other.stripe_ranks:
            ours, theirs = list(stripe_ranks) or "none", list(other.stripe_ranks) or "none"
            why = f"{both} share blocks with different ranks: {ours} and {theirs}. {_CURE}"
        elif block_bytes != other.block_bytes or (shards and other.shards not in ((), shards)):
            why = (
                f"{both} are said to be replicas, but their blocks differ in size ({block_bytes:,}"
                f" and {other.block_bytes:,} bytes) or in shards. Name as replicas only the ranks"
                " that hold the same bytes"
            )
        else:
            continue
        raise FormatMismatch(why, field="stripe_ranks")


def _can_share(worker: WorkerSession, other: WorkerSession) -> bool:
    """Whether `worker` can pull stripes from `other`, through that worker's local port."""
    same_machine = worker.location.machine.is_same_as(other.location.machine)
    return same_machine and bool(other.local_port.address)
