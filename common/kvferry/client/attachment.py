"""Attaches an engine's memory to a worker, for as long as a Unix socket stays open.

The engine sends the memory's layout with its file descriptors or CUDA handles, and the worker maps
it. The worker closes its end of the socket only after it has released the memory. End-of-file
therefore proves that the worker has stopped touching the memory or has died, which makes it a
fence. The memory is attached again only after that proof.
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

from kvferry.client.attachment_history import AttachmentHistory, PoolLocation
from kvferry.client.fork_safety import reset_after_fork
from kvferry.client.os_resources import out_of_descriptors, start_thread
from kvferry.errors import (
    GroupNotReady,
    LeaderLost,
    UnknownGroup,
    WorkerLost,
    decode_error,
)
from kvferry.memory.cuda import Allocation
from kvferry.memory.cuda_virtual import VirtualBuffer
from kvferry.memory.tensors import as_list, describe
from kvferry.protocol.frames import receive_frame, send_frame, socket_address
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry.v1.attach_pb2 import AttachRequest, AttachResponse, Segment
from kvferry.validation import limits
from kvferry.validation.arguments import check_wait
from kvferry.validation.requests import check_name

log = logging.getLogger("kvferry")

# These errors are expected while the leader or the worker is starting, so attaching is retried.
_TRANSIENT_ERRORS = GroupNotReady, LeaderLost, UnknownGroup, WorkerLost

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """Close a forked child's copies of the sockets, which would keep a dead engine attached."""
    for connection in _open_sockets:
        connection.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


class Attachment:
    """Made by `Client.attach`: an engine's memory, which one worker uses as a device pool.

    It keeps the tensors alive until it is closed, and a background thread attaches them again
    after the worker restarts. It is thread-safe, and leaving a `with` block closes it.

    Attributes:
        pool: The pool's name.
        group: The worker's group.
        rank: The worker's rank.
        blocks: The number of blocks in the memory.
        block_bytes: The size of one block, summed over all the tensors.
        closed: Whether `close` has been called. It is also true in a forked child.
    """

    def __init__(
        self,
        request: AttachRequest,
        tensors: Any,
        block_axis: int,
        find_socket: Callable[[float], str],
        history: AttachmentHistory,
        timeout_s: float,
    ) -> None:
        self.pool, self.group, self.rank = request.pool, request.group, request.rank
        tensors = as_list(tensors)
        layout, buffers = describe(tensors, block_axis)
        self.blocks, self.block_bytes = layout.blocks, layout.block_bytes
        # The memory id is never zero and never changes. The attachment id is new for each attach.
        request.memory_id = secrets.randbits(64) | 1
        request.blocks = layout.blocks
        request.segments.extend(Segment(**segment._asdict()) for segment in layout.segments)
        self._request = request
        self._find_socket = find_socket
        self._history = history
        self._state_changed = threading.Condition()
        # The socket is set for as long as a worker may have the memory.
        self._socket: socket.socket | None = None
        self._socket_path = ""
        self._attached = False
        # Whether this is a forked child, and a worker may still have the parent's memory.
        self._inherited = False
        self.closed = False
        reset_after_fork(self)
        with contextlib.ExitStack() as resources:
            self._descriptors: list[int] = []
            self._virtual_buffer: VirtualBuffer | None = None
            # Until the list is cleared, it keeps an allocator from reusing the tensors' memory.
            resources.callback(tensors.clear)
            for buffer in buffers:
                if isinstance(buffer, Allocation):
                    request.cuda_handles.append(buffer.handle)
                    request.gpu_uuid = buffer.gpu_uuid
                elif isinstance(buffer, VirtualBuffer):
                    request.cuda_allocation_bytes.extend(each.size for each in buffer.mappings)
                    request.gpu_uuid = buffer.gpu_uuid
                    self._virtual_buffer = buffer
                else:
                    self._descriptors.append(buffer.open())
                    resources.callback(os.close, self._descriptors[-1])
            self._attach_with_retries(timeout_s)
            self._resources = resources.pop_all()
        try:
            start_thread(self._stay_attached, "kvferry-attach")
        except BaseException:
            with self._resources:
                self._close_socket()
            raise

    @property
    def attached(self) -> bool:
        """Whether a worker has the memory attached right now."""
        return self._attached

    def wait_attached(self, timeout: float) -> bool:
        """Wait until the memory is attached, as after a fence or a worker's restart.

        Return False if that takes more than `timeout` seconds, or if the attachment is closed.
        """
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._attached or self.closed, check_wait(timeout))
            return self._attached

    def ping(self, timeout: float) -> bool:
        """Return whether the worker that has the memory answers within `timeout` seconds.

        A frozen worker cannot be fenced. So a caller that must have its blocks back within a time
        limit asks this before each transfer.
        """
        timeout = check_wait(timeout)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            with socket_address(Path(self._socket_path)) as address:
                connection.connect(address)
            connection.shutdown(socket.SHUT_WR)
            return connection.recv(1) == b"" and self._attached
        return False

    def fence(self, timeout: float, *, pool: str | None = None) -> bool:
        """Make sure that no earlier transfer can touch the memory any more, without the leader.

        The worker is told to release the memory, and transfers on the pool fail with PoolDetached.
        The memory is then attached again in the background.

        Args:
            timeout: How many seconds to wait for the worker.
            pool: A new name to attach the memory under.

        Returns:
            True if the worker has released the memory or died. False if it has done neither yet,
            so that it may still write to the memory.
        """
        timeout = check_wait(timeout)
        if self._inherited:
            return False
        with self._state_changed:
            if pool is not None:
                self.pool = self._request.pool = check_name(pool, "pool")
            self._attached = False
            connection = self._socket
            if connection is None:
                return True
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            # The background thread clears the socket when it reads end-of-file.
            return self._state_changed.wait_for(lambda: self._socket is not connection, timeout)

    def close(self, timeout: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S) -> bool:
        """Detach the memory permanently. Transfers on the pool fail with PoolDetached.

        Return True if the worker has released the memory or died within `timeout` seconds.
        Otherwise the worker may still write to it, and the tensors are kept alive until it stops.
        """
        timeout = check_wait(timeout)
        if self._inherited:
            return False
        with self._state_changed:
            self.closed = True
            self._state_changed.notify_all()
        fenced = self.fence(timeout)
        if fenced:
            self._release_resources()
        else:
            log.warning("the worker of rank %d has not released pool %s yet", self.rank, self.pool)
        return fenced

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._state_changed = threading.Condition()
        self._inherited = not self.closed or self._socket is not None
        self._attached, self.closed = False, True

    def _release_resources(self) -> None:
        """Close the memory's descriptors, and drop the references to the tensors."""
        with self._state_changed:
            self._resources.close()

    def _attach_with_retries(self, timeout_s: float) -> None:
        """Attach for the first time. Raise a transient error only when no time is left to retry."""
        retry = Retry(timeout_s=timeout_s)
        while True:
            try:
                self._attach_once(max(retry.time_left_s, retry.next_delay_s))
                return
            except _TRANSIENT_ERRORS:
                if retry.time_left_s < retry.next_delay_s:
                    raise
            retry.pause()

    def _stay_attached(self) -> None:
        """Run the background thread: attach again whenever the worker releases the memory."""
        retry, errors = Retry(wait=self._wait_closed), RepeatedErrors()
        while True:
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    self._socket.recv(1)  # The worker sends nothing, so this waits for end-of-file.
                self._close_socket()
                retry.reset()
                errors.reset()
            if not retry.pause():
                break
            try:
                self._attach_once(None)
            except _TRANSIENT_ERRORS:
                continue
            except Exception as error:  # noqa: BLE001 - the cause of any error may go away
                if errors.is_new(error) and not self.closed:
                    log.warning("cannot attach pool %s again: %r", self.pool, error)
        self._release_resources()

    def _wait_closed(self, timeout_s: float) -> bool:
        with self._state_changed:
            return self._state_changed.wait_for(lambda: self.closed, timeout_s)

    def _attach_once(self, timeout_s: float | None) -> None:
        """Find the worker and attach to it. With no timeout, wait for its answer indefinitely."""
        path = self._find_socket(timeout_s or limits.DEFAULT_HEARTBEAT_TIMEOUT_S)
        try:
            connection = socket.socket(socket.AF_UNIX)
        except OSError as error:
            raise out_of_descriptors(error) from None
        _open_sockets.add(connection)
        try:
            self._handshake(connection, path, timeout_s)
        except BaseException as error:
            connection.close()
            self._close_socket()
            if not isinstance(error, OSError):
                raise
            raise WorkerLost(
                f"cannot attach to rank {self.rank} at {path} ({error.strerror or error}): the"
                " engine must run on its worker's machine, and have access to its --socket-dir"
            ) from None

    def _handshake(self, connection: socket.socket, path: str, timeout_s: float | None) -> None:
        """Connect to the worker's socket, send the attach request, and wait for the answer."""
        connection.settimeout(timeout_s)
        with socket_address(Path(path)) as address:
            connection.connect(address)
        # The socket is published only now, because a fence can shut down only a connected one.
        with self._state_changed:
            if self.closed:
                connection.close()
                return
            self._socket, self._socket_path = connection, path
            self._id = self._request.attachment_id = secrets.randbits(64)
            location = PoolLocation(self.group, self.pool, self.rank)
            self._history.record_held(self._id, location, path)
            request = self._request.SerializeToString()
        if self._virtual_buffer is None:
            send_frame(connection, request, self._descriptors)
        else:
            with self._virtual_buffer.exported() as descriptors:
                send_frame(connection, request, descriptors)
        with receive_frame(connection) as (answer, _):
            response = AttachResponse.FromString(answer)
        if response.HasField("error"):
            raise decode_error(response.error)
        connection.settimeout(None)
        with self._state_changed:
            self._attached = not self.closed
            self._state_changed.notify_all()

    def _close_socket(self) -> None:
        """Close the socket and record the memory as released, which completes a waiting fence."""
        with self._state_changed:
            if self._socket is not None:
                self._socket.close()
                self._history.record_released(self._id)
            self._socket, self._attached = None, False
            self._state_changed.notify_all()
