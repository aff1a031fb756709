"""An engine's memory, lent to a worker for as long as a socket stays open.

The worker closes its side only when it has let go of the memory, so end-of-file proves that it has
stopped or died. Only after that proof is the memory attached again.
"""

import contextlib
import logging
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from kvferry.client.forking import reset_after_fork
from kvferry.client.resources import out_of_descriptors, start_thread
from kvferry.client.settling import Place, ReleasedAttachments
from kvferry.errors import (
    GroupNotReady,
    LeaderLost,
    UnknownGroup,
    WorkerLost,
    decode_error,
)
from kvferry.memory.cuda import Allocation
from kvferry.memory.tensors import as_list, describe
from kvferry.protocol.frames import receive_frame, send_frame, socket_address
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry.v1.attach_pb2 import AttachRequest, AttachResponse, Segment
from kvferry.validation import limits
from kvferry.validation.arguments import check_wait
from kvferry.validation.requests import check_name

log = logging.getLogger("kvferry")

_PASSING_ERRORS = GroupNotReady, LeaderLost, UnknownGroup, WorkerLost

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_sockets() -> None:
    """A forked child must not keep a dead engine's pool attached."""
    for connection in _sockets:
        connection.close()


os.register_at_fork(after_in_child=_close_sockets)


class Attachment:
    """Made by `Client.attach`. It attaches again by itself after its worker restarts."""

    def __init__(
        self,
        request: AttachRequest,
        tensors: Any,
        block_axis: int,
        find_socket: Callable[[float], str],
        released: ReleasedAttachments,
        timeout_s: float,
    ) -> None:
        self.pool, self.group, self.rank = request.pool, request.group, request.rank
        layout, buffers = describe(tensors := as_list(tensors), block_axis)
        self.blocks, self.block_bytes = layout.blocks, layout.block_bytes
        request.memory_id = secrets.randbits(64) | 1
        request.blocks = layout.blocks
        request.segments.extend(Segment(**s._asdict()) for s in layout.segments)
        self._request = request
        self._find_socket = find_socket
        self._released = released
        self._changed = threading.Condition()
        self._socket: socket.socket | None = None
        self._attached = False
        self._inherited = False  # whether the memory is lent by the process that forked this one
        self.closed = False
        reset_after_fork(self)
        with contextlib.ExitStack() as files:
            self._descriptors = []
            files.callback(tensors.clear)  # until then, no allocator may hand their memory on
            for buffer in buffers:
                if isinstance(buffer, Allocation):
                    request.cuda_handles.append(buffer.handle)
                    request.gpu_uuid = buffer.gpu_uuid
                else:
                    self._descriptors.append(buffer.open())
                    files.callback(os.close, self._descriptors[-1])
            self._attach_within(timeout_s)
            self._files = files.pop_all()
        try:
            start_thread(self._stay_attached, "kvferry-attach")
        except BaseException:
            with self._files:
                self._drop_socket()
            raise

    @property
    def attached(self) -> bool:
        return self._attached

    def wait_attached(self, timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._attached or self.closed, check_wait(timeout))
            return self._attached

    def fence(self, timeout: float, *, pool: str | None = None) -> bool:
        """Get proof, without the leader, that the worker no longer touches the memory.

        Transfers on the pool fail with PoolDetached, and it is then attached anew, as `pool` if
        that is given. False means that the worker has neither stopped nor died yet.
        """
        timeout = check_wait(timeout)
        if self._inherited:
            return False
        with self._changed:
            if pool is not None:
                self.pool = self._request.pool = check_name(pool, "pool")
            connection, self._attached = self._socket, False
            if connection is None:
                return True
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            return self._changed.wait_for(lambda: self._socket is not connection, timeout)

    def close(self, timeout: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S) -> bool:
        """Take the memory back for good. Returns as `fence` does."""
        timeout = check_wait(timeout)
        if self._inherited:
            return False
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        if stopped := self.fence(timeout):
            self._close_files()
        else:
            log.warning("the worker of rank %d has not let go of pool %s", self.rank, self.pool)
        return stopped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._inherited = not self.closed or self._socket is not None
        self._attached, self.closed = False, True

    def _close_files(self) -> None:
        with self._changed:
            self._files.close()

    def _attach_within(self, timeout_s: float) -> None:
        retry = Retry(timeout_s=timeout_s)
        while True:
            try:
                self._attach(max(retry.time_left_s, retry.next_delay_s))
                return
            except _PASSING_ERRORS:
                if retry.time_left_s < retry.next_delay_s:
                    raise
            retry.pause()

    def _stay_attached(self) -> None:
        retry, refusals = Retry(wait=self._wait_closed), RepeatedErrors()
        while True:
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    self._socket.recv(1)
                self._drop_socket()
                retry.reset()
                refusals.reset()
            if not retry.pause():
                break
            try:
                self._attach(None)
            except _PASSING_ERRORS:
                continue
            except Exception as error:  # noqa: BLE001 - whatever it is, it may pass
                if refusals.is_new(error) and not self.closed:
                    log.warning("cannot attach pool %s again: %r", self.pool, error)
        self._close_files()

    def _wait_closed(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.closed, timeout_s)

    def _attach(self, timeout_s: float | None) -> None:
        path = self._find_socket(timeout_s or limits.DEFAULT_HEARTBEAT_TIMEOUT_S)
        try:
            connection = socket.socket(socket.AF_UNIX)
        except OSError as error:
            raise out_of_descriptors(error) from None
        _sockets.add(connection)
        try:
            self._shake_hands(connection, path, timeout_s)
        except BaseException as error:
            connection.close()
            self._drop_socket()
            if not isinstance(error, OSError):
                raise
            raise WorkerLost(
                f"cannot attach to rank {self.rank} at {path} ({error.strerror or error}): the"
                " engine must be on its worker's machine, and be allowed into its --socket-dir"
            ) from None

    def _shake_hands(self, connection: socket.socket, path: str, timeout_s: float | None) -> None:
        connection.settimeout(timeout_s)
        with socket_address(Path(path)) as address:
            connection.connect(address)
        with self._changed:  # only now, since a fence can shut down only a connected socket
            if self.closed:
                connection.close()
                return
            self._socket = connection
            self._id = self._request.attachment_id = secrets.randbits(64)
            self._released.hold(self._id, Place(self.group, self.pool, self.rank), path)
            request = self._request.SerializeToString()
        send_frame(connection, request, self._descriptors)
        with receive_frame(connection) as (answer, _):
            response = AttachResponse.FromString(answer)
        if response.HasField("error"):
            raise decode_error(response.error)
        connection.settimeout(None)
        with self._changed:
            self._attached = not self.closed
            self._changed.notify_all()

    def _drop_socket(self) -> None:
        with self._changed:
            if self._socket is not None:
                self._socket.close()
                self._released.release(self._id)
            self._socket, self._attached = None, False
            self._changed.notify_all()
