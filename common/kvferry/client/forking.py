"""Resets the client's objects in a forked child.

A child has none of its parent's threads, and a lock that one of them held stays locked for ever.
It also shares the parent's sockets, so it must send nothing on them. Each object that has a lock
or a thread therefore registers here, and is told to reset itself before the child runs on.
"""

import os
import weakref
from typing import Protocol

import grpc

from kvferry.errors import InvalidRequest, Unsupported

# Older versions leave a child with its parent's poller. The child's calls then get no answer, or
# crash the child or the parent.
_GRPC_THAT_SURVIVES_FORK = (1, 86)


class ResetsAfterFork(Protocol):
    def _after_fork(self) -> None:
        """Runs in the child, while it has one thread. It must not take an inherited lock."""


_objects: weakref.WeakSet[ResetsAfterFork] = weakref.WeakSet()
_parent_was_connected = False


def reset_after_fork(thing: ResetsAfterFork) -> None:
    """Register an object, once all its attributes are set. This does not keep it alive."""
    _objects.add(thing)


def inherited() -> InvalidRequest:
    """The error for using, in a child, a client that the parent had used."""
    return InvalidRequest("this client was in use before the process forked; make a new one")


def note_parent_was_connected() -> None:
    global _parent_was_connected
    _parent_was_connected = True


def check_grpc_works_here() -> None:
    """Refuse to connect in a child whose copy of gRPC is still tied to the parent's."""
    if not _parent_was_connected:
        return
    cure = "fork before the first use of a client, or use multiprocessing's spawn method"
    if tuple(map(int, grpc.__version__.split(".")[:2])) < _GRPC_THAT_SURVIVES_FORK:
        raise Unsupported(
            f"grpcio {grpc.__version__} cannot connect in a process that was forked while a client"
            f" was open; install {'.'.join(map(str, _GRPC_THAT_SURVIVES_FORK))} or later, {cure}"
        )
    if (support := os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "")).lower() in ("0", "false", "no"):
        raise Unsupported(
            f"with GRPC_ENABLE_FORK_SUPPORT={support}, gRPC cannot connect in a process that was"
            f" forked while a client was open; unset it, {cure}"
        )


def _reset_all() -> None:
    for thing in list(_objects):
        thing._after_fork()


os.register_at_fork(after_in_child=_reset_all)
