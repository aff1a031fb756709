"""Builds the commands that workers get about copies and labels, and queues them for sending.

The protocol's names differ from the code's. A command is an `Order`. `Hurry` raises a priority,
`forget` clears labels, and `Keep` saves the group metadata, which the protocol calls `memo`.
"""

from hashlib import blake2b

from kvferry.v1.worker_pb2 import Hurry, Keep, LocalBlocks, Order, Stop, Ticket, Upload
from kvferry.validation import limits
from kvferry.validation.ids import ID, Index
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.effects import Effect, LogWarning, SendCommand
from kvferry_leader.core.transfers.copy import Copy, GroupMetadataWrite


class Dispatcher:
    """Turns the scheduler's decisions into commands. It owns the secret that makes tickets."""

    def __init__(self, secret: bytes, effects: list[Effect]) -> None:
        self._secret = secret
        self._effects = effects

    def start(self, copy: Copy, now: float) -> None:
        """Send the command that starts a copy to every rank of its group."""
        copy.mark_dispatched(copy.group.workers)
        if isinstance(copy, GroupMetadataWrite):
            # This sends the metadata as it is now, so a write that starts late undoes no reset.
            command = Order(keep=Keep(stamp=copy.stamp, memo=copy.group.metadata))
        else:
            command = _copy_command(copy, now)
            if copy.counterpart:
                self._fill_ticket(command.copy.ticket, copy, copy.counterpart)
        self._send_to_busy_workers(copy, command)

    def stop(self, copy: Copy) -> None:
        self._send_to_busy_workers(copy, Order(stop=Stop(stamp=copy.stamp)))

    def raise_priority(self, copy: Copy, priority: int) -> None:
        copy.priority = priority
        self._send_to_busy_workers(copy, Order(hurry=Hurry(stamp=copy.stamp, priority=priority)))

    def clear_labels(self, group: Group, pool: str, ids: Index) -> None:
        """Have every rank clear these blocks' labels, so that a later leader finds them empty."""
        workers = [worker for worker in group.workers.values() if pool in worker.pools]
        page = limits.IDS_PER_TRANSFER.maximum
        for start in range(0, len(ids), page):
            blocks = LocalBlocks(pool=pool, ids=ids[start : start + page].astype(ID).tobytes())
            self._effects.append(SendCommand(workers, Order(forget=blocks)))

    def empty_blocks(self, group: Group, pool: Pool, ids: Index) -> None:
        """Empty blocks at once, without waiting for the copies that use them."""
        filled = ids[pool.stamps[ids] != 0]
        if len(filled):
            pool.mark_empty(filled)
            self.clear_labels(group, pool.name, filled)

    def warn_if_weights_may_differ(self, receiver: Group, sender: Group) -> None:
        """Warn, once for each pair, of groups that share blocks though nobody said they may."""
        if (
            receiver.format.model_id
            or sender.format.model_id
            or receiver.sharing_domain
            or sender.name in receiver.senders_warned_about
            or receiver.name in sender.senders_warned_about
        ):
            return
        receiver.senders_warned_about.add(sender.name)
        message = (
            f"groups {receiver.name} and {sender.name} share blocks, and neither has a model id. If"
            " they serve different weights, such as fine-tunes of one model, they get wrong KV."
            " Start their workers with --model-id, or say which may share with --sharing-domain"
        )
        self._effects.append(LogWarning(message, {"group": receiver.name, "sender": sender.name}))

    def _fill_ticket(self, ticket: Ticket, copy: Copy, counterpart: Copy) -> None:
        """Write the ticket that lets the receiver pull. Sender and receiver get the same code."""
        receiver = copy if copy.target else counterpart
        ticket.stamp = receiver.stamp
        ticket.code = blake2b(ticket.stamp.to_bytes(8), key=self._secret, digest_size=16).digest()
        ticket.slices.extend(receiver.slices)
        if counterpart.source:  # The receiver is also told where to pull from.
            sender = counterpart.group
            workers = [sender.workers[rank] for rank in range(sender.ranks)]
            if sender is copy.group:
                ticket.senders.extend(worker.local_port for worker in workers)
            else:
                self.warn_if_weights_may_differ(copy.group, sender)
                ticket.senders.extend(worker.data_port for worker in workers)
            ticket.source_kind = counterpart.source.pool.kind
            ticket.long_pulls = sender.supports_slices and copy.group.supports_slices

    def _send_to_busy_workers(self, copy: Copy, command: Order) -> None:
        if workers := copy.connected_busy_workers():
            self._effects.append(SendCommand(workers, command))


def _copy_command(copy: Copy, now: float) -> Order:
    command = Order()
    fields = command.copy
    fields.stamp, fields.priority, fields.timeout_s = copy.stamp, copy.priority, copy.deadline - now
    if source := copy.source:
        fields.source.pool, fields.source.ids = source.pool.name, source.ids.astype(ID).tobytes()
        fields.source_stamps = source.stamps
    if target := copy.target:
        fields.target.pool, fields.target.ids = target.pool.name, target.ids.astype(ID).tobytes()
        fields.notes = target.metadata
    if copy.removal is not None:
        fields.removal.SetInParent()
        fields.removal.MergeFrom(copy.removal)
    elif isinstance(copy.objects, Upload):
        fields.upload.CopyFrom(copy.objects)
    elif copy.objects:
        fields.download.CopyFrom(copy.objects)
    return command
