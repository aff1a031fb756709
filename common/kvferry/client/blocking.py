"""The client."""

import concurrent.futures
import contextlib
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

from kvferry import limits
from kvferry.blocks import Blocks
from kvferry.channels import DEFAULT_LEADER, Endpoint, Tls, retry_delays
from kvferry.checks import (
    DEFAULT_GROUP,
    check_handoff_id,
    check_name,
    check_priority,
    check_targets,
    check_timeout,
    has_work,
)
from kvferry.client.attachment import Attachment
from kvferry.client.cache import LOAD_PRIORITY, Cache, Keys
from kvferry.client.future import TransferFuture
from kvferry.client.holding import Holder, Synchronizes, as_event
from kvferry.client.payload import Read, Write
from kvferry.client.session import Reader, Session
from kvferry.client.settling import has_settled
from kvferry.errors import GroupNotReady, InvalidRequest, KvferryError, LeaderLost, UnknownGroup
from kvferry.format import Format
from kvferry.ids import as_ids
from kvferry.keys import KEY_BYTES, Prompt, join_keys
from kvferry.layers import POLICIES, FullAttention, LayerGroup
from kvferry.limits import DEFAULT_SILENCE_LIMIT_S, DEFAULT_TIMEOUT_S
from kvferry.results import Freed, Taken, TransferResult
from kvferry.state import ClusterState, GroupState
from kvferry.v1.attach_pb2 import AttachRequest
from kvferry.v1.cache_pb2 import CacheRequest, CacheSpec, Locate, Open
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest
from kvferry.v1.transfer_pb2 import (
    Call,
    GetStateRequest,
    ReadRequest,
    TransferRequest,
    WriteRequest,
)

T = TypeVar("T")


class Client:
    """A thread-safe connection to a leader, opened on first use and made again when it breaks.

    Timeouts are in seconds. Priorities run from -100 to 100, and higher goes first.
    """

    def __init__(
        self, address: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        self._session = Session(Endpoint(address, token, tls))
        self._name = secrets.token_hex(8)
        self._serials = itertools.count()
        self._attachments: tuple[Attachment, ...] = ()  # replaced whole, so read with no lock
        self._attaching = threading.Lock()
        self._holder = Holder(self._tell)
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "kvferry-callbacks")

    def transfer(
        self,
        source: Blocks,
        target: Blocks,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
        request_id: str | None = None,
        epoch: int = 0,
        after: Synchronizes | None = None,
    ) -> TransferFuture[TransferResult]:
        """Copy `source.ids[i]` to `target.ids[i]`, for all i, on every rank.

        Raises at once what it can see alone; the rest comes through the future. A `request_id`
        makes a retry safe, and `epoch` (from `state`) keeps it from running on a later leader.
        `after` is a CUDA event or stream that must be done before a worker touches the blocks.
        """
        if not has_work(len(source.ids), len(target.ids)):
            return self._ended_future(TransferResult(), request_id)
        future: TransferFuture[TransferResult] = self._new_future(request_id)
        same_pool = (source.group, source.pool) == (target.group, target.pool)
        check_targets(target.ids, source.ids if same_pool else None)
        call = Call()
        request = call.transfer
        source.write_to(request.source)
        target.write_to(request.target)
        request.priority = check_priority(priority)
        request.request_id = future.request_id
        if request_id:
            limits.REQUEST_ID_BYTES.check(len(request_id.encode()))
        request.no_retry = not request_id
        request.epoch = epoch
        if source.group == target.group:
            pools: tuple[str, ...] = source.pool, target.pool
        else:
            pools = (target.pool,)
            self._bind(request, source.group, source.pool)
        self._bind(request, target.group, *pools)
        return self._send(
            call, future, timeout, target.group, pools, TransferResult.from_proto, after
        )

    def write(
        self,
        target: Blocks,
        buffers: Sequence[Any],
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
    ) -> TransferResult:
        """Fill blocks from `buffers`: for each rank, its blocks' bytes joined in order."""
        return self._begin_write(target, buffers, timeout, priority).run()

    def read(
        self, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S, priority: int = 0
    ) -> list[bytes]:
        """For each rank, the bytes of its blocks joined in order."""
        return self._begin_read(source, timeout, priority).run()

    def attach(
        self,
        pool: str,
        tensors: Any,
        *,
        group: str = DEFAULT_GROUP,
        rank: int = 0,
        block_axis: int = 0,
        format: Format | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> Attachment:
        """Lend shared or CUDA memory to this machine's worker of `rank`, as the device pool `pool`.

        `tensors` is a numpy, torch or CuPy array, or a list or dict of them. Block i is each
        one's slice i along `block_axis`. Waits up to `timeout` for the worker to have joined.
        """
        if not 0 <= rank < limits.RANKS.maximum:
            raise InvalidRequest(f"no group has a rank {rank}")
        request = AttachRequest(
            group=check_name(group, "group"),
            rank=rank,
            pool=check_name(pool, "pool"),
            format=(format or Format()).to_proto(),
        )

        def find_socket(timeout_s: float) -> str:
            state = self._group(group, timeout_s)
            if rank >= state.ranks:
                raise InvalidRequest(f"group {group} has {state.ranks} ranks, so no rank {rank}")
            if rank not in state.workers:
                raise GroupNotReady(f"rank {rank} of group {group} has not joined")
            return state.workers[rank].socket_path

        attachment = Attachment(request, tensors, block_axis, find_socket, check_timeout(timeout))
        with self._attaching:
            self._attachments = (*(a for a in self._attachments if not a.closed), attachment)
        return attachment

    def open_cache(
        self,
        group: str = DEFAULT_GROUP,
        *,
        pool: str = "device",
        block_tokens: int | None = None,
        layer_groups: Sequence[LayerGroup] = (FullAttention(),),
        reserved_host: int = 0,
        reserved_disk: int = 0,
        policy: Literal["learned", "lru"] = "learned",
        spare_disk: bool = False,
        reset: bool = False,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[Cache]:
        """Hand the group's host and disk pools to a prefix cache, or join the one that it has.

        `pool` is the engine's, which loads fill and stores read. `block_tokens` is by default the
        format's. The first `reserved_*` blocks of each pool are left for transfers by id.
        `spare_disk` writes to disk only what has been hit. `reset` empties the cache, and is
        needed to change its block size, layer groups or reserved blocks.
        """
        if policy not in POLICIES:
            raise InvalidRequest(f"the policy is one of {', '.join(POLICIES)}, not {policy!r:.40}")
        if not layer_groups or not all(isinstance(kind, LayerGroup) for kind in layer_groups):
            raise InvalidRequest("layer groups are FullAttention(), SlidingWindow(n) and the like")
        cache = Cache(self, group, pool, layer_groups)
        try:
            cache._spec = CacheSpec(
                block_tokens=block_tokens or 0,
                layer_groups=[kind.to_proto() for kind in layer_groups],
                reserved_host_blocks=reserved_host,
                reserved_disk_blocks=reserved_disk,
                policy=POLICIES[policy],
                spare_disk=spare_disk,
            )
        except (TypeError, ValueError) as error:
            raise InvalidRequest(
                f"tokens and blocks are counted in whole numbers: {error}"
            ) from None
        return (
            cache.reset(timeout=timeout)
            if reset
            else cache._open(CacheRequest(open=Open()), timeout)
        )

    def offer(
        self, handoff_id: str, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[Freed]:
        """Offer blocks to whoever knows `handoff_id`, for `timeout` seconds.

        They are free again when the future has settled, however it ends.
        """
        request = HandoffRequest()
        source.write_to(request.offer)
        return self._hand_off(handoff_id, request, source, Freed.from_proto, timeout)

    def take(
        self,
        handoff_id: str,
        target: Blocks,
        *,
        only: Iterable[int] | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = LOAD_PRIORITY,
    ) -> TransferFuture[Taken]:
        """Copy what is offered under `handoff_id`, all or none, and so free the sender.

        `only` picks some of the offered blocks, by their places from zero: one for each target.
        """
        request = HandoffRequest()
        target.write_to(request.take.target)
        if only is not None and (len(places := as_ids(only)) or len(target)):
            has_work(len(places), len(target))
            request.take.places.extend(places.tolist())
        check_targets(target.ids)
        return self._hand_off(handoff_id, request, target, Taken.from_proto, timeout, priority)

    def decline(self, handoff_id: str) -> TransferFuture[TransferResult]:
        """Free the sender, even if its offer has yet to arrive."""
        request = HandoffRequest(handoff_id=check_handoff_id(handoff_id), decline=Decline())
        return self._call(request, TransferResult.from_proto, DEFAULT_TIMEOUT_S)

    def locate(
        self, prompt: Keys, *, group: str = DEFAULT_GROUP, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[dict[str, int]]:
        """For a router: how many of the prompt's tokens each group with the format of `group`
        has in its own cache. It changes nothing."""
        keys = join_keys(prompt.keys if isinstance(prompt, Prompt) else prompt)
        request = CacheRequest(group=check_name(group, "group"), locate=Locate(keys=keys))
        limits.BLOCKS_PER_CACHE_CALL.check(len(keys) // KEY_BYTES)
        return self._call(request, lambda result: dict(result.cache.tokens_by_group), timeout)

    def state(self, *, timeout: float = DEFAULT_SILENCE_LIMIT_S) -> ClusterState:
        """The groups, their workers and their pools."""
        return self._state("", check_timeout(timeout))

    def wait_ready(
        self, group: str = DEFAULT_GROUP, timeout: float = DEFAULT_TIMEOUT_S
    ) -> GroupState:
        """Wait for the leader, and for every rank of `group`. Raises what was missing last."""
        check_name(group, "group")
        error: KvferryError = LeaderLost("no answer from the leader")
        for left_s in _tries(timeout):
            try:
                state = self._group(group, left_s)
            except (LeaderLost, UnknownGroup) as missing:
                error = missing
                continue
            if state.ready:
                return state
            absent = sorted(set(range(state.ranks)) - set(state.workers))
            why = f"lacks ranks {absent}" if absent else "is shutting down, or restoring its cache"
            error = GroupNotReady(f"after {timeout:g} s, group {group} {why}")
        raise error

    def wait_settled(self, error: KvferryError, timeout: float) -> bool:
        """Wait until the transfer that raised `error` can no longer touch its blocks.

        If it is still running somewhere, it is cancelled. False if the time runs out.
        """
        if error.settled or error.handle is None:
            return error.settled
        for left_s in _tries(timeout):
            with contextlib.suppress(LeaderLost):
                if has_settled(self._session.connection(left_s), error.handle, left_s):
                    return True
        return False

    def close(self, *, cancel: bool = False) -> None:
        """Wait for open transfers to end, after cancelling them if asked; detach; disconnect."""
        futures = self._session.open_futures()
        for future in futures:
            if cancel and isinstance(future, TransferFuture):
                future.cancel()
        concurrent.futures.wait(futures)
        for attachment in self._attachments:
            attachment.close()
        self._session.close()
        self._callbacks.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(cancel=error_type is not None)

    def _new_request_id(self) -> str:
        # With the process id, children forked from one unused client do not repeat each other.
        return f"{self._name}-{os.getpid()}-{next(self._serials)}"

    def _state(self, group: str, timeout_s: float) -> ClusterState:
        connection, request = self._session.connection(timeout_s), GetStateRequest(group=group)
        with connection.calling() as stub:
            state = stub.GetState(request, timeout=timeout_s, metadata=connection.metadata)
        return ClusterState.from_proto(state)

    def _group(self, name: str, timeout_s: float) -> GroupState:
        if (group := self._state(name, timeout_s).groups.get(name)) is None:
            raise UnknownGroup(f"no worker of group {name} has joined")
        return group

    def _begin_write(
        self, target: Blocks, buffers: Sequence[Any], timeout_s: float, priority: int
    ) -> Write:
        header = WriteRequest(request_id=self._new_request_id(), priority=check_priority(priority))
        self._bind(header, target.group, target.pool)
        return Write(self._session, header, target, buffers, timeout_s)

    def _begin_read(self, source: Blocks, timeout_s: float, priority: int) -> Read:
        request = ReadRequest(request_id=self._new_request_id(), priority=check_priority(priority))
        self._bind(request, source.group, source.pool)
        return Read(self._session, request, source, timeout_s)

    def _hand_off(
        self,
        handoff_id: str,
        request: HandoffRequest,
        blocks: Blocks,
        read: Reader[T],
        timeout_s: float,
        priority: int = 0,
    ) -> TransferFuture[T]:
        request.handoff_id = check_handoff_id(handoff_id)
        pools = (blocks.pool,) if len(blocks) else ()
        return self._call(request, read, timeout_s, priority, blocks.group, pools)

    def _call(
        self,
        request: CacheRequest | HandoffRequest,
        read: Reader[T],
        timeout_s: float,
        priority: int = 0,
        group: str = "",
        pools: tuple[str, ...] = (),
        future: TransferFuture[T] | None = None,
        after: Synchronizes | None = None,
    ) -> TransferFuture[T]:
        """`pools` are those of `group` that it may touch."""
        future = future or self._new_future()
        request.request_id, request.priority = future.request_id, check_priority(priority)
        self._bind(request, group, *pools)
        call = Call(cache=request) if isinstance(request, CacheRequest) else Call(handoff=request)
        return self._send(call, future, timeout_s, group, pools, read, after)

    def _send(
        self,
        call: Call,
        future: TransferFuture[T],
        timeout_s: float,
        group: str,
        pools: tuple[str, ...],
        read: Reader[T],
        after: Synchronizes | None,
    ) -> TransferFuture[T]:
        event = as_event(after)
        call.held = event is not None
        self._session.send(call, future, check_timeout(timeout_s), group, pools, read)
        future.tag = max(future.tag, call.tag)
        if event is not None:
            self._holder.release_after(event, call.tag, future)
        return future

    def _new_future(self, request_id: str | None = None) -> TransferFuture[Any]:
        return TransferFuture(self, request_id or self._new_request_id())

    def _ended_future(self, result: T, request_id: str | None = None) -> TransferFuture[T]:
        future = self._new_future(request_id)
        future.set_result(result)
        return future

    def _bind(
        self,
        request: TransferRequest | WriteRequest | ReadRequest | CacheRequest | HandoffRequest,
        group: str,
        *pools: str,
    ) -> None:
        """Tie a request to this client's attachments as they are now, not as it will find them."""
        for attachment in self._attachments:
            if not attachment.closed and attachment.group == group and attachment.pool in pools:
                request.attachments.append(attachment.id)

    def _tell(self, call: Call) -> None:
        with contextlib.suppress(InvalidRequest):  # closed, so the future is ending anyway
            self._session.send(call, concurrent.futures.Future(), DEFAULT_TIMEOUT_S)

    def _run_callback(self, callback: Callable[[], None]) -> None:
        try:
            self._callbacks.submit(callback)
        except RuntimeError:  # the client or the interpreter is shutting down
            callback()


def _tries(timeout_s: float) -> Iterator[float]:
    """The time left before each try, with pauses between them. There is always one."""
    deadline = time.monotonic() + timeout_s
    for delay in retry_delays():
        yield min(max(deadline - time.monotonic(), 0.1), limits.TIMEOUT_S.maximum)
        if time.monotonic() >= deadline:
            return
        time.sleep(min(delay, 0.05))
