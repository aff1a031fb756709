"""Decides whether one group may take blocks from another, and what each of its ranks then pulls.

The two formats must be equal, whereas the ranks of one group need only not contradict each other.
Otherwise two models could exchange blocks through a group that states less. Only `split` may
differ, and only if every rank of both groups has stated its shards.

Wherever it appears, `by_identity` says that a block is known to be from an engine of the reader's
identity. A model id that a group merely took from its first engine then does not matter.
"""

from kvferry.errors import FormatMismatch, Unsupported, clone_error
from kvferry.types.format import check_same_format, mismatch
from kvferry.v1.worker_pb2 import Slice
from kvferry_leader.core.cluster import resplit
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool


def serve_same_model(one: Group, other: Group) -> bool:
    """Whether a router may choose between the two groups for some request."""
    return _are_compatible(one, other, not one.identities.isdisjoint(other.identities))


def can_pull(receiver: Group, sender: Group, by_identity: bool = False) -> bool:
    """Whether a pull from `sender` is expected to work, so that a cache may promise it."""
    return (
        sender.ready
        and sender.has_data_ports
        and _are_compatible(receiver, sender, by_identity)
        and not _why_unreachable(receiver, sender)
        and sender.reachability not in receiver.reachability.failed_senders
    )


def check_can_pull(receiver: Group, sender: Group, by_identity: bool = False) -> None:
    """Raise unless a pull from `sender` may be tried. A pull that failed before may be retried."""
    sender.check_ready()
    if can_pull(receiver, sender, by_identity):
        return
    if receiver.sharing_domain != sender.sharing_domain:
        raise receiver.domain_mismatch(f"group {sender.name}", sender.sharing_domain)
    cannot_pull = f"group {receiver.name} cannot pull from {sender.name}"
    try:
        _check_compatible(receiver, sender, by_identity)
    except FormatMismatch as error:
        raise clone_error(error, f"{cannot_pull}: {error}") from None
    for worker in sender.workers.values():
        if not worker.data_port.address:
            raise Unsupported(
                f"{worker} has no data port to pull from; start it with --peer-listen"
            )
    if why := _why_unreachable(receiver, sender):
        raise Unsupported(f"{cannot_pull}: {why}")


def plan_slices(receiver: Group, target: Pool, sender: Group, source: Pool) -> tuple[Slice, ...]:
    """Return the slices of a ticket, for groups that may exchange blocks or for a single group."""
    return resplit.plan_slices(
        resplit.End(receiver.split, target.is_striped),
        resplit.End(sender.split, source.is_striped),
        by_shards=not _have_same_split(receiver, sender),
    )


def _are_compatible(one: Group, other: Group, by_identity: bool) -> bool:
    """Whether a block of one group means the same in the other, as far as can be known.

    This is `_check_compatible` without its errors, which would be too slow for every lookup.
    """
    return (
        one.sharing_domain == other.sharing_domain
        and one.format_of_model == other.format_of_model
        and _model_ids_agree(one, other, by_identity)
        and (_have_same_split(one, other) or not _why_cannot_resplit(one, other))
    )


def _check_compatible(receiver: Group, sender: Group, by_identity: bool) -> None:
    """Raise the FormatMismatch that says why `_are_compatible` is false, if it is."""
    if not _model_ids_agree(receiver, sender, by_identity):
        raise mismatch("model_id", receiver.format.model_id, sender.format.model_id)
    check_same_format(receiver.format_of_model, sender.format_of_model)
    if _have_same_split(receiver, sender) or not (why := _why_cannot_resplit(receiver, sender)):
        return
    for field, ours, theirs in (
        ("split", receiver.format.split, sender.format.split),
        ("ranks", receiver.ranks, sender.ranks),
        ("block_bytes", receiver.block_bytes, sender.block_bytes),
    ):
        if ours != theirs:
            error = mismatch(field, ours, theirs)
            raise clone_error(error, f"{error}, and the blocks cannot be re-split because {why}")
    raise FormatMismatch(f"their shards differ, and {why}", field="shards")


def _model_ids_agree(one: Group, other: Group, by_identity: bool) -> bool:
    are_from_engines = one.model_id_is_from_engine and other.model_id_is_from_engine
    return (by_identity and are_from_engines) or one.format.model_id == other.format.model_id


def _have_same_split(one: Group, other: Group) -> bool:
    """Whether each rank's whole block means the same as that rank's in the other group."""
    return (
        one.format.split == other.format.split
        and one.block_bytes == other.block_bytes
        and resplit.have_same_shards(one.split, other.split)
    )


def _why_cannot_resplit(receiver: Group, sender: Group) -> str:
    for group in (receiver, sender):
        if not group.split.has_shards:
            return f"group {group.name} has not stated which layers and heads each rank holds"
    return resplit.why_cannot_resplit(receiver.split, sender.split)


def _why_unreachable(receiver: Group, sender: Group) -> str:
    """Return why the receiver's workers cannot pull from the sender's, or "" if they can."""
    is_striped = receiver.split.is_striped or sender.split.is_striped
    if is_striped and not (receiver.supports_slices and sender.supports_slices):
        return (
            "one group keeps its blocks in stripes, and some workers are too old for that. Upgrade"
            " them"
        )
    same_rank_only = not is_striped and _have_same_split(receiver, sender)
    return receiver.reachability.why_unreachable(sender.reachability, same_rank_only)
