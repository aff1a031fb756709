"""Resets the client's objects in a forked child.

A child has none of its parent's threads, so a lock that one of them held stays locked forever. The
child also shares the parent's sockets, and must send nothing on them. Each object that has a lock
or a thread therefore registers here, and is reset before the child continues.
"""

import os
import weakref
from typing import Protocol

import grpc

from kvferry.errors import InvalidRequest, Unsupported

# Older versions leave a child with its parent's poller. The child's calls then get no answer, or
# crash the child or the parent.
_MIN_FORK_SAFE_GRPC = (1, 86)


class ResetsAfterFork(Protocol):
    """An object that can be registered with `reset_after_fork`."""

    def _after_fork(self) -> None:
        """Reset the object in the child, which has one thread. Take no inherited lock."""


# Every future is registered, and a WeakSet would take twice as long to add and remove one.
_registered: set[weakref.ref[ResetsAfterFork]] = set()
_parent_was_connected = False


def reset_after_fork(instance: ResetsAfterFork) -> None:
    """Register an object, once all its attributes are set. This does not keep it alive."""
    _registered.add(weakref.ref(instance, _registered.discard))


def inherited_client_error() -> InvalidRequest:
    """Return the error for using, in a child process, a client that the parent has used."""
    return InvalidRequest(
        "this client was in use before the process forked; create a new client in the child"
    )


def record_parent_was_connected() -> None:
    """Record, in a child process, that the parent had a client open when it forked."""
    global _parent_was_connected
    _parent_was_connected = True


def check_grpc_is_usable() -> None:
    """Raise Unsupported in a child whose copy of gRPC is still tied to the parent's."""
    if not _parent_was_connected:
        return
    cure = "fork before the first use of a client, or use multiprocessing's spawn method"
    version = tuple(map(int, grpc.__version__.split(".")[:2]))
    if version < _MIN_FORK_SAFE_GRPC:
        raise Unsupported(
            f"grpcio {grpc.__version__} cannot connect in a process that was forked while a client"
            f" was open; install {'.'.join(map(str, _MIN_FORK_SAFE_GRPC))} or later, {cure}"
        )
    fork_support = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "")
    if fork_support.lower() in ("0", "false", "no"):
        raise Unsupported(
            f"with GRPC_ENABLE_FORK_SUPPORT={fork_support}, gRPC cannot connect in a process that"
            f" was forked while a client was open; unset it, {cure}"
        )


def _reset_all() -> None:
    for reference in list(_registered):
        if (instance := reference()) is not None:
            instance._after_fork()


os.register_at_fork(after_in_child=_reset_all)
