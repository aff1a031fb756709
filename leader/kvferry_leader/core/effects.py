"""The actions that the core asks its driver to perform, in the order in which it lists them."""

from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.v1.worker_pb2 import Order
from kvferry_leader.core.cluster.worker_session import WorkerSession


class SendCommand(NamedTuple):
    """Send one command to each of these workers. The protocol's name for a command is `Order`."""

    workers: list[WorkerSession]
    command: Order


class Disconnect(NamedTuple):
    """Close a worker's stream with this error, or with none if the worker asked to leave."""

    worker: WorkerSession
    error: KvferryError | None


class NotifyEnded(NamedTuple):
    """Wake the callers who wait for the operation with this stamp, since it has its result."""

    stamp: int


class NotifySettled(NamedTuple):
    """Wake those callers again: an operation that had ended unsettled is now settled."""

    stamp: int


class RecordTransfer(NamedTuple):
    """Count a finished transfer in the metrics, and log it. Merged calls count one each."""

    stamp: int
    route: str
    error: KvferryError | None
    bytes: int
    seconds: float
    calls: int = 1


class LogWarning(NamedTuple):
    """Log a warning for the operator, with `fields` added to the log line."""

    message: str
    fields: dict[str, object]


Effect = SendCommand | Disconnect | NotifyEnded | NotifySettled | RecordTransfer | LogWarning
