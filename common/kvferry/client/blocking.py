"""The client."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.cache import LOAD_PRIORITY, Cache, Keys
from kvferry.client.caller import Caller
from kvferry.client.future import TransferFuture
from kvferry.client.holding import Synchronizes
from kvferry.client.payload import Read, Write
from kvferry.client.pending import Reader
from kvferry.errors import (
    GroupNotReady,
    InvalidRequest,
    KvferryError,
    LeaderLost,
    LimitExceeded,
    UnknownGroup,
    clone_error,
)
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint, Tls
from kvferry.protocol.encoding import write_blocks
from kvferry.protocol.retry import POLL_DELAYS_S, Retry
from kvferry.types.addresses import HostPort
from kvferry.types.blocks import Blocks, check_blocks
from kvferry.types.format import Format, encode_format
from kvferry.types.layers import POLICIES, FullAttention, LayerGroup, encode_layer_group
from kvferry.types.prompt import Prompt, join_keys
from kvferry.types.results import (
    Freed,
    Taken,
    TransferResult,
    decode_freed,
    decode_result,
    decode_taken,
)
from kvferry.types.state import ClusterState, GroupState, decode_state
from kvferry.v1.attach_pb2 import AttachRequest
from kvferry.v1.cache_pb2 import EVICTION_POLICY_UNSPECIFIED, CacheRequest, CacheSpec, Locate, Open
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest
from kvferry.v1.transfer_pb2 import (
    Call,
    ReadRequest,
    WriteRequest,
)
from kvferry.validation import limits
from kvferry.validation.arguments import MAX_UINT32, check_kind, check_wait, check_whole, is_list
from kvferry.validation.ids import as_ids
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S, DEFAULT_TIMEOUT_S
from kvferry.validation.requests import (
    DEFAULT_GROUP,
    check_id,
    check_name,
    check_priority,
    check_targets,
    check_timeout,
    has_work,
)

T = TypeVar("T")
_MOST_AXES = 64  # numpy's


class Client:
    """A thread-safe connection to a leader, opened on first use and made again when it breaks.

    Timeouts are in seconds. Priorities run from -100 to 100, and higher goes first.
    """

    def __init__(
        self, leader: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        try:
            address = HostPort.parse(str(leader))
        except ValueError as error:
            raise InvalidRequest(f"{leader!r:.60} is not a leader's address: {error}") from None
        self._caller = Caller(Endpoint(str(address), token, tls))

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
        check_blocks(source, target)
        check_kind(request_id, str | None, "a request id is text")
        if request_id:
            check_id(request_id, "request")
        if not has_work(len(source.ids), len(target.ids)):
            return self._caller.ended_future(TransferResult(), request_id)
        future: TransferFuture[TransferResult] = self._caller.new_future(request_id)
        same_pool = (source.group, source.pool) == (target.group, target.pool)
        check_targets(target.ids, source.ids if same_pool else None)
        call = Call()
        request = call.transfer
        write_blocks(request.source, source)
        write_blocks(request.target, target)
        request.priority = check_priority(priority)
        request.request_id = future.request_id
        request.no_retry = not request_id
        request.epoch = check_whole(epoch, "an epoch")
        if source.group == target.group:
            pools: tuple[str, ...] = source.pool, target.pool
        else:
            pools = (target.pool,)
            self._caller.bind(request, source.group, source.pool)
        self._caller.bind(request, target.group, *pools)
        return self._caller.send(call, future, timeout, target.group, pools, decode_result, after)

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
        rank = check_whole(rank, "a rank", most=limits.RANKS.maximum - 1)
        block_axis = check_whole(block_axis, "block_axis", -_MOST_AXES, _MOST_AXES)
        check_kind(format, Format | None, "a format is a Format")
        request = AttachRequest(
            group=check_name(group, "group"),
            rank=rank,
            pool=check_name(pool, "pool"),
            format=encode_format(format or Format()),
        )

        def find_socket(timeout_s: float) -> str:
            state = self._group(group, timeout_s)
            if rank >= state.ranks:
                raise InvalidRequest(f"group {group} has {state.ranks} ranks, so no rank {rank}")
            if rank not in state.workers:
                raise GroupNotReady(f"rank {rank} of group {group} has not joined")
            return state.workers[rank].socket_path

        attachment = Attachment(
            request, tensors, block_axis, find_socket, self._caller.released, check_timeout(timeout)
        )
        self._caller.keep(attachment)
        return attachment

    def open_cache(
        self,
        group: str = DEFAULT_GROUP,
        *,
        pool: str = "device",
        block_tokens: int | None = None,
        layer_groups: Sequence[LayerGroup] = (FullAttention(),),
        reserved_host_blocks: int | None = None,
        reserved_disk_blocks: int | None = None,
        policy: Literal["learned", "lru"] | None = None,
        spare_disk: bool | None = None,
        reset: bool = False,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[Cache]:
        """Hand the group's host and disk pools to a prefix cache, or join the one that it has.

        `pool` is the engine's, which loads fill and stores read. The first `reserved_*` blocks of
        each pool are left for transfers by id. `spare_disk` writes to disk only what has been hit.
        What is None stays as the cache has it. `reset` starts afresh, empty and from the defaults:
        only so can its block size, layer groups or reserved blocks be changed.
        """
        if policy is not None and str(policy) not in POLICIES:
            raise InvalidRequest(f"the policy is one of {', '.join(POLICIES)}, not {policy!r:.40}")
        if not (isinstance(layer_groups, Sequence) and layer_groups):
            raise InvalidRequest("give a list of layer groups, such as [FullAttention()]")
        group, pool, layers = check_name(group, "group"), check_name(pool, "pool"), (*layer_groups,)
        spec = CacheSpec(
            block_tokens=_count(block_tokens, "block_tokens") or 0,
            layer_groups=[encode_layer_group(kind) for kind in layers],
            reserved_host_blocks=_count(reserved_host_blocks, "reserved_host_blocks"),
            reserved_disk_blocks=_count(reserved_disk_blocks, "reserved_disk_blocks"),
            policy=POLICIES[policy] if policy else EVICTION_POLICY_UNSPECIFIED,
            spare_disk=check_kind(spare_disk, bool | None, "spare_disk is True or False"),
        )
        # Engines follow a cache's calls by callbacks, and adding one must not fail in mid-step.
        self._caller.callbacks.start()
        return self._caller.call(
            CacheRequest(group=group, spec=spec, open=Open(reset=reset)),
            lambda result: Cache(self._caller, group, pool, layers, result.cache.spec),
            timeout,
        )

    def offer(
        self, handoff_id: str, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[Freed]:
        """Offer blocks to whoever knows `handoff_id`, for `timeout` seconds.

        They are free again when the future has settled, however it ends.
        """
        check_blocks(source)
        request = HandoffRequest()
        write_blocks(request.offer, source)
        return self._hand_off(handoff_id, request, source, decode_freed, timeout)

    def take(
        self,
        handoff_id: str,
        target: Blocks,
        *,
        places: Iterable[int] | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = LOAD_PRIORITY,
    ) -> TransferFuture[Taken]:
        """Copy what is offered under `handoff_id`, all or none, and so free the sender.

        `places` picks some of the offered blocks, counted from zero: one for each target.
        """
        check_blocks(target)
        request = HandoffRequest()
        write_blocks(request.take.target, target)
        if places is not None and (len(picked := as_ids(places)) or len(target)):
            has_work(len(picked), len(target))
            request.take.places.extend(picked.tolist())
        check_targets(target.ids)
        return self._hand_off(handoff_id, request, target, decode_taken, timeout, priority)

    def decline(self, handoff_id: str) -> TransferFuture[TransferResult]:
        """Free the sender, even if its offer has yet to arrive."""
        request = HandoffRequest(handoff_id=check_id(handoff_id, "handoff"), decline=Decline())
        return self._caller.call(request, decode_result, DEFAULT_TIMEOUT_S)

    def locate(
        self, prompt: Keys, *, group: str = DEFAULT_GROUP, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[dict[str, int]]:
        """For a router: how many of the prompt's tokens each group with the format of `group`
        has in its own cache. It changes nothing, and looks only at what fits in one call."""
        keys = prompt.keys if isinstance(prompt, Prompt) else prompt
        fitting = keys[: limits.BLOCKS_PER_CACHE_CALL.maximum] if is_list(keys) else keys
        locate = Locate(keys=join_keys(fitting))
        request = CacheRequest(group=check_name(group, "group"), locate=locate)
        return self._caller.call(
            request, lambda result: dict(result.cache.tokens_by_group), timeout
        )

    def state(self, *, timeout: float = DEFAULT_HEARTBEAT_TIMEOUT_S) -> ClusterState:
        """The groups, their workers and their pools."""
        return self._state("", check_timeout(timeout))

    def wait_ready(
        self, group: str = DEFAULT_GROUP, timeout: float = DEFAULT_TIMEOUT_S
    ) -> GroupState:
        """Wait for the leader, and for every rank of `group`. Raises what was missing last."""
        check_name(group, "group")
        error: KvferryError = LeaderLost("no answer from the leader")
        timeout = check_wait(timeout)
        for left_s in Retry(POLL_DELAYS_S, timeout_s=timeout):
            try:
                state = self._group(group, left_s)
            except (LeaderLost, UnknownGroup) as missing:
                error = clone_error(missing)
                continue
            if state.ready:
                return state
            absent = sorted(set(range(state.ranks)) - set(state.workers))
            why = f"lacks ranks {absent}" if absent else "is shutting down, or restoring its cache"
            error = GroupNotReady(f"after {timeout:g} s, group {group} {why}")
        raise clone_error(error)  # Raised itself, `error` would hold this frame, which holds it.

    def wait_settled(self, error: KvferryError, timeout: float) -> bool:
        """Wait until the transfer that raised `error` can no longer touch its blocks.

        If it is still running somewhere, it is cancelled. False if the time runs out.
        """
        return self._caller.wait_settled(error, timeout)

    def close(self, *, cancel: bool = False) -> None:
        """Wait for open transfers to end, after cancelling them if asked; detach; disconnect."""
        self._caller.close(cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(cancel=error_type is not None)

    def _state(self, group: str, timeout_s: float) -> ClusterState:
        return decode_state(self._caller.session.connection(timeout_s).get_state(group, timeout_s))

    def _group(self, name: str, timeout_s: float) -> GroupState:
        connection = self._caller.session.connection(timeout_s)
        try:
            state = decode_state(connection.get_state(name, timeout_s))
        except LimitExceeded as error:  # Those who wait for a group wait for this to pass too.
            raise LeaderLost(f"the leader is too busy to answer: {error}") from None
        if (group := state.groups.get(name)) is None:
            raise UnknownGroup(f"no worker of group {name} has joined")
        return group

    def _begin_write(
        self, target: Blocks, buffers: Sequence[Any], timeout_s: float, priority: int
    ) -> Write:
        check_blocks(target)
        header = WriteRequest(
            request_id=self._caller.new_request_id(), priority=check_priority(priority)
        )
        self._caller.bind(header, target.group, target.pool)
        return Write(self._caller.session, header, target, buffers, timeout_s)

    def _begin_read(self, source: Blocks, timeout_s: float, priority: int) -> Read:
        check_blocks(source)
        request = ReadRequest(
            request_id=self._caller.new_request_id(), priority=check_priority(priority)
        )
        self._caller.bind(request, source.group, source.pool)
        return Read(self._caller.session, request, source, timeout_s)

    def _hand_off(
        self,
        handoff_id: str,
        request: HandoffRequest,
        blocks: Blocks,
        read: Reader[T],
        timeout_s: float,
        priority: int = 0,
    ) -> TransferFuture[T]:
        request.handoff_id = check_id(handoff_id, "handoff")
        pools = (blocks.pool,) if len(blocks) else ()
        return self._caller.call(request, read, timeout_s, priority, blocks.group, pools)


def _count(value: int | None, what: str) -> int | None:
    return None if value is None else check_whole(value, what, most=MAX_UINT32)
