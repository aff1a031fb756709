"""`Client`, the entry point of the Python API. `asynchronous` wraps it for asyncio."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.cache import LOAD_PRIORITY, Cache, PromptOrKeys
from kvferry.client.core import ClientCore
from kvferry.client.cuda_gate import Synchronizes
from kvferry.client.future import TransferFuture
from kvferry.client.pending_call import ResultDecoder
from kvferry.client.read_write import Read, Write
from kvferry.errors import (
    GroupNotReady,
    InvalidRequest,
    KvferryError,
    LeaderLost,
    LimitExceeded,
    UnknownGroup,
    clone_error,
)
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint
from kvferry.protocol.encoding import make_transfer_call, write_blocks
from kvferry.protocol.results import decode_freed, decode_result, decode_taken
from kvferry.protocol.retry import POLL_DELAYS_S, Retry
from kvferry.protocol.tls import Tls
from kvferry.results import Freed, Taken, TransferResult
from kvferry.types.addresses import HostPort
from kvferry.types.blocks import Blocks, check_blocks
from kvferry.types.format import Format, check_format_text, encode_format
from kvferry.types.layers import POLICIES, FullAttention, LayerGroup, encode_layer_group
from kvferry.types.prompt import Prompt, join_keys
from kvferry.types.shards import Shard, check_replicas, encode_shards
from kvferry.types.state import ClusterState, GroupState, decode_state
from kvferry.v1.attach_pb2 import AttachRequest
from kvferry.v1.cache_pb2 import (
    EVICTION_POLICY_UNSPECIFIED,
    CacheRequest,
    CacheSpec,
    Drain,
    Locate,
    Open,
)
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest
from kvferry.v1.transfer_pb2 import ReadRequest, WriteRequest
from kvferry.validation import limits
from kvferry.validation.arguments import (
    MAX_UINT32,
    check_each,
    check_int,
    check_type,
    check_wait,
    is_sliceable,
)
from kvferry.validation.ids import as_ids
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S, DEFAULT_TIMEOUT_S
from kvferry.validation.requests import (
    DEFAULT_GROUP,
    check_counts,
    check_id,
    check_name,
    check_priority,
    check_targets,
    check_timeout,
    warn_if_empty,
)

T = TypeVar("T")
_MAX_AXES = 64  # This is numpy's limit.


class Client:
    """A connection to a leader, for moving KV-cache blocks and using the prefix cache.

    It is thread-safe. It connects on first use, and reconnects by itself. Its calls take effect in
    the order in which they were submitted. Leaving a `with` block closes it, and after an exception
    cancels its pending transfers first.

    Methods that return a `TransferFuture` do not block. They raise at once what the client can
    detect alone, such as a malformed argument, and all other errors come through the future. Every
    error is a `KvferryError`. Timeouts are in seconds.

    Args:
        leader: The leader's address, as "host:port".
        token: The leader's token, if it requires one.
        tls: The TLS settings, if the leader uses TLS.
    """

    def __init__(
        self, leader: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        try:
            address = HostPort.parse(str(leader))
        except ValueError as error:
            raise InvalidRequest(f"{leader!r:.60} is not a valid leader address: {error}") from None
        self._core = ClientCore(Endpoint(str(address), token, tls))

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
        """Copy block `source.ids[i]` to block `target.ids[i]`, for every i, on every rank.

        Once the leader accepts the transfer, the targets' old content is gone, even if it fails.

        Args:
            source: The blocks to read. An id may repeat.
            target: The blocks to write, in any pool of the same group or of another.
            timeout: The deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.
            request_id: A name that makes a retry safe. Until 60 s after the transfer has settled,
                the leader answers a repeat with the first outcome, and does not run it again.
            epoch: The `epoch` from `state`. A restarted leader, which has forgotten the request
                id, then refuses a retry with LeaderLost.
            after: A CUDA event or stream to wait for before a worker touches the blocks.

        Returns:
            A future of the `TransferResult`.

        Raises:
            CountMismatch: The source and the target differ in length.
            DuplicateTarget: A target id is repeated.
            OverlappingBlocks: A block is both a source and a target.
            LimitExceeded: There are too many ids, or too many calls in flight.
        """
        check_blocks(source, target)
        if request_id is not None and check_type(request_id, str, "request_id must be a string"):
            check_id(request_id, "request")
        count = len(source.ids)
        check_counts(count, len(target.ids))
        if warn_if_empty(count):
            return self._core.completed_future(TransferResult(), request_id)
        future: TransferFuture[TransferResult] = self._core.new_future(request_id)
        same_pool = source.pool == target.pool and source.group == target.group
        check_targets(target.ids, source.ids if same_pool else None)
        call = make_transfer_call(source, target)
        request = call.transfer
        request.priority = check_priority(priority)
        request.request_id = future.request_id
        request.no_retry = not request_id
        request.epoch = check_int(epoch, "an epoch")
        if source.group == target.group:
            pools: tuple[str, ...] = source.pool, target.pool
        else:
            # Between groups, settling depends only on the receivers, since the senders only read.
            pools = (target.pool,)
            self._core.bind_attachments(request, source.group, source.pool)
        self._core.bind_attachments(request, target.group, *pools)
        return self._core.send_call(
            call, request, future, timeout, target.group, pools, decode_result, after
        )

    def write(
        self,
        target: Blocks,
        buffers: Sequence[Any],
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
    ) -> TransferResult:
        """Fill blocks with the caller's bytes, and wait until every rank has them.

        The bytes pass through the leader, so `attach` is much faster for large amounts.

        Args:
            target: The blocks to write.
            buffers: For each rank, bytes or an array with its blocks concatenated in order.
            timeout: The deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.

        Raises:
            SizeMismatch: The buffers do not fill the blocks exactly.
            KvferryError: The write was refused or failed for another reason.
        """
        return self._begin_write(target, buffers, timeout, priority).run()

    def read(
        self, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S, priority: int = 0
    ) -> list[bytes]:
        """Wait for the content of blocks, and return it. The bytes pass through the leader.

        Args:
            source: The blocks to read.
            timeout: The deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.

        Returns:
            For each rank, the bytes of its blocks concatenated in order.

        Raises:
            BlockEmpty: A block holds nothing.
            KvferryError: The read was refused or failed for another reason.
        """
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
        identity: str = "",
        layer_groups: Sequence[LayerGroup] = (),
        shards: Iterable[Shard] = (),
        replicas: Iterable[int] = (),
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> Attachment:
        """Give a worker on this machine direct access to an engine's memory, as a device pool.

        The pool is usable once every rank has attached memory under the same name.

        Args:
            pool: The name for the pool.
            tensors: A numpy, torch or CuPy array, or a list or dict of them, in CUDA memory or in
                shared memory (see `shared_array`).
            group: The worker's group.
            rank: The worker's rank.
            block_axis: Block i is made of each tensor's slice i along this axis.
            format: What the bytes mean. A worker that has no format yet adopts it.
            identity: A name for the engine's weights and settings, with which it salts every key.
                It opts in to the rolling upgrades of docs/groups.md: the format's `model_id`
                becomes a proposal, and a group with no engine attached changes to this format.
            layer_groups: With an identity, those that the engine will open the cache with.
            shards: Which layers and heads a block holds, in order. With them, blocks can move to
                and from groups that split the model in another way.
            replicas: The ranks whose blocks have the same bytes as this rank's, including it. Those
                on one machine keep one copy between them in host memory and on disk.
            timeout: How many seconds to wait for the worker to join and to map the memory.

        Returns:
            The `Attachment`. Closing it, or this client, detaches the memory.

        Raises:
            InvalidLayout: The tensors cannot be shared, overlap, or do not fit the shards.
            FormatMismatch: The format or `block_bytes` differs from the worker's. If the error's
                metadata has "waiting", the group will change its format, so try again later.
            PoolExists: The worker already has a pool of that name.
            LeaderLost, UnknownGroup, GroupNotReady, WorkerLost: The worker was not reached in time.
        """
        rank = check_int(rank, "a rank", maximum=limits.RANKS.maximum - 1)
        block_axis = check_int(block_axis, "block_axis", -_MAX_AXES, _MAX_AXES)
        check_type(format, Format | None, "format must be a Format")
        request = AttachRequest(
            group=check_name(group, "group"),
            rank=rank,
            pool=check_name(pool, "pool"),
            format=encode_format(format or Format()),
            identity=check_format_text(identity, "an identity"),
            shards=encode_shards(check_each(shards, Shard, "shards must be a list of Shard")),
            replicas=check_replicas(replicas, rank, limits.RANKS.maximum),
        )
        if not isinstance(layer_groups, Sequence) or (layer_groups and not identity):
            raise InvalidRequest("layer_groups must be a list, and needs an identity")
        request.layer_groups.extend(map(encode_layer_group, layer_groups))

        def find_socket(timeout_s: float) -> str:
            state = self._group_state(group, timeout_s)
            if rank >= state.ranks:
                raise InvalidRequest(
                    f"group {group} has {state.ranks} ranks, so there is no rank {rank}"
                )
            if rank not in state.workers:
                raise GroupNotReady(f"rank {rank} of group {group} has not joined")
            return state.workers[rank].socket_path

        attachment = Attachment(
            request,
            tensors,
            block_axis,
            find_socket,
            self._core.attachment_history,
            check_timeout(timeout),
        )
        self._core.add_attachment(attachment)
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
        send_tokens: bool = False,
        keys_have_identity: bool = False,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[Cache]:
        """Create a prefix cache in the group's host and disk pools, or join the existing one.

        Creating it discards what was written to those pools by id, except in reserved blocks. A
        setting that is None keeps the value that the cache has.

        Args:
            group: The group whose cache to open.
            pool: The engine's pool, which loads write to and stores read from.
            block_tokens: The number of tokens in a block. By default, that of the group's format.
            layer_groups: The model's kinds of attention. Each has its own block table.
            reserved_host_blocks: How many leading host blocks are left for transfers by id.
            reserved_disk_blocks: How many leading disk blocks are left for transfers by id.
            policy: The eviction policy. A new cache uses "learned".
            spare_disk: Offload a block to disk only after it has been hit.
            reset: Empty the cache and start from the default settings. This is the only way to
                change its `block_tokens`, layer groups or reserved blocks.
            send_tokens: Send each `Prompt`'s token ids, salt and adapter name with its stores, so
                that a leader with --kv-events can publish its blocks. This discloses the prompts to
                the leader and its subscribers. It applies only to the returned `Cache`.
            keys_have_identity: Every key is salted with the `identity` that `pool` was attached
                with. Lookups then also hit in groups that took another model id from an engine.
            timeout: The deadline, in seconds from now.

        Returns:
            A future of the `Cache`. It fails with FormatMismatch if the existing cache has another
            `block_tokens`, other layer groups or other reserved blocks.
        """
        if policy is not None and str(policy) not in POLICIES:
            raise InvalidRequest(f"policy must be one of {', '.join(POLICIES)}, not {policy!r:.40}")
        if not (isinstance(layer_groups, Sequence) and layer_groups):
            raise InvalidRequest("layer_groups must be a list of one or more layer groups")
        group, pool = check_name(group, "group"), check_name(pool, "pool")
        check_type(send_tokens, bool, "send_tokens must be True or False")
        layers = tuple(layer_groups)
        spec = CacheSpec(
            block_tokens=_optional_count(block_tokens, "block_tokens") or 0,
            layer_groups=[encode_layer_group(layer_group) for layer_group in layers],
            reserved_host_blocks=_optional_count(reserved_host_blocks, "reserved_host_blocks"),
            reserved_disk_blocks=_optional_count(reserved_disk_blocks, "reserved_disk_blocks"),
            policy=POLICIES[policy] if policy else EVICTION_POLICY_UNSPECIFIED,
            spare_disk=check_type(spare_disk, bool | None, "spare_disk must be True or False"),
        )
        check_type(keys_have_identity, bool, "keys_have_identity must be True or False")
        # Engines add callbacks to a cache's futures in the middle of a step, which must not fail
        # for lack of a thread.
        self._core.callbacks.start()
        return self._core.send_request(
            CacheRequest(group=group, spec=spec, open=Open(reset=reset)),
            lambda result: Cache(
                self._core,
                group,
                pool,
                layers,
                result.cache,
                send_tokens=send_tokens,
                keys_have_identity=keys_have_identity,
            ),
            timeout,
        )

    def offer(
        self, handoff_id: str, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[Freed]:
        """Offer blocks to another engine: the sender's half of a prefill/decode handoff.

        The two halves may be called in either order. The blocks must stay unchanged until the
        future has settled, however it ends.

        Args:
            handoff_id: The name that both sides use for the handoff. It can be used only once.
            source: The blocks to offer.
            timeout: After this many seconds the offer fails with DeadlineExceeded.

        Returns:
            A future that ends when the receiver has taken or declined the blocks.
        """
        check_blocks(source)
        request = HandoffRequest()
        write_blocks(request.offer, source)
        return self._send_handoff(handoff_id, request, source, decode_freed, timeout)

    def take(
        self,
        handoff_id: str,
        target: Blocks,
        *,
        places: Iterable[int] | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = LOAD_PRIORITY,
    ) -> TransferFuture[Taken]:
        """Copy offered blocks and end the offer: the receiver's half of a prefill/decode handoff.

        Args:
            handoff_id: The name that the sender gave to `offer`.
            target: The blocks to write. With none, the offer is only ended.
            places: For each target, the index of the offered block that it gets. By default, all
                the offered blocks are copied in order.
            timeout: The deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.

        Returns:
            A future whose result says `prefilled` only if all the requested blocks have arrived.
            It fails with UnknownHandoff if no offer comes within the heartbeat timeout.
        """
        check_blocks(target)
        request = HandoffRequest()
        write_blocks(request.take.target, target)
        if places is not None:
            indices = as_ids(places)
            if len(indices) or len(target):
                check_counts(len(indices), len(target))
                request.take.places.extend(indices.tolist())
        check_targets(target.ids)
        return self._send_handoff(handoff_id, request, target, decode_taken, timeout, priority)

    def decline(self, handoff_id: str) -> TransferFuture[TransferResult]:
        """End a handoff without copying, to free the sender's blocks. The offer may come later."""
        request = HandoffRequest(handoff_id=check_id(handoff_id, "handoff"), decline=Decline())
        return self._core.send_request(request, decode_result, DEFAULT_TIMEOUT_S)

    def locate(
        self,
        prompt: PromptOrKeys,
        *,
        group: str = DEFAULT_GROUP,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[dict[str, int]]:
        """Ask how much of a prompt each group has in its own cache, for cache-aware routing.

        It pins and changes nothing. Of a prompt that is too long for one call, only the part that
        fits is considered.

        Args:
            prompt: The prompt, or the engine's own block hashes (16 bytes or more each).
            group: Only ready groups with this group's format and sharing domain are considered.
                Their model ids may differ if they run an engine of the same identity as it does.
            timeout: The deadline, in seconds from now.

        Returns:
            A future of the number of cached tokens, by group name.
        """
        keys = prompt.keys if isinstance(prompt, Prompt) else prompt
        if is_sliceable(keys):  # `join_keys` refuses anything else.
            keys = keys[: limits.BLOCKS_PER_CACHE_CALL.maximum]
        locate = Locate(keys=join_keys(keys))
        request = CacheRequest(group=check_name(group, "group"), locate=locate)
        return self._core.send_request(
            request, lambda result: dict(result.cache.tokens_by_group), timeout
        )

    def drain(
        self,
        group: str = DEFAULT_GROUP,
        *,
        time_limit: float = limits.DEFAULT_DRAIN_S,
        wait: bool = False,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[TransferResult]:
        """Start to copy a group's most valuable blocks to its object store or to other groups.

        The future ends as soon as the drain has started, and `GroupState.drain` shows its progress.
        If the group is being drained already, this changes only `time_limit` and `wait`.

        Args:
            group: The group that is about to be stopped. It goes on serving until then.
            time_limit: The seconds after which the remaining blocks are given up.
            wait: If the blocks have nowhere to go, wait for a group that can take them.
            timeout: The deadline for starting, in seconds from now.
        """
        check_type(wait, bool, "wait must be True or False")
        drain = Drain(time_limit_s=check_timeout(time_limit), wait=wait)
        request = CacheRequest(group=check_name(group, "group"), drain=drain)
        return self._core.send_request(request, decode_result, timeout)

    def cancel_drain(
        self, group: str = DEFAULT_GROUP, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[TransferResult]:
        """Stop a group's drain if it is running, and tell the leader that the group will stay."""
        request = CacheRequest(group=check_name(group, "group"), drain=Drain(cancel=True))
        return self._core.send_request(request, decode_result, timeout)

    def state(self, *, timeout: float = DEFAULT_HEARTBEAT_TIMEOUT_S) -> ClusterState:
        """Return the leader's epoch and its groups, with their workers and pools.

        Raises:
            LeaderLost: The leader did not answer within `timeout` seconds.
        """
        timeout_s = check_timeout(timeout)
        connection = self._core.session.connection(timeout_s)
        return decode_state(connection.get_state("", timeout_s))

    def wait_ready(
        self, group: str = DEFAULT_GROUP, timeout: float = DEFAULT_TIMEOUT_S
    ) -> GroupState:
        """Wait until the leader is up and every rank of `group` has joined. Return its state.

        Raises:
            LeaderLost, UnknownGroup, GroupNotReady: What was still missing after `timeout` seconds.
            Unauthenticated: The leader rejected the token.
        """
        check_name(group, "group")
        error: KvferryError = LeaderLost("no answer from the leader")
        timeout = check_wait(timeout)
        for time_left_s in Retry(POLL_DELAYS_S, timeout_s=timeout):
            try:
                state = self._group_state(group, time_left_s)
            except (LeaderLost, UnknownGroup) as failure:
                error = clone_error(failure)
                continue
            if state.ready:
                return state
            absent = sorted(set(range(state.ranks)) - set(state.workers))
            why = f"lacks ranks {absent}" if absent else "is shutting down, or restoring its cache"
            error = GroupNotReady(f"after {timeout:g} s, group {group} {why}")
        # Raising `error` itself would form a cycle through its traceback and this frame.
        raise clone_error(error)

    def wait_settled(self, error: KvferryError, timeout: float) -> bool:
        """Wait until no worker can touch the blocks of the transfer that raised `error`.

        Call it before reusing the blocks if `error.settled` is false, which happens when a process
        is lost or its I/O is stuck. If the transfer is still running, it is cancelled.

        Returns:
            True once the transfer has settled, or False after `timeout` seconds.
        """
        return self._core.wait_settled(error, timeout)

    def close(self, *, cancel: bool = False) -> None:
        """Wait for pending transfers to end, close all attachments, and disconnect.

        With `cancel`, the pending transfers are cancelled first. Later calls raise InvalidRequest.
        """
        self._core.close(cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(cancel=error_type is not None)

    def _group_state(self, name: str, timeout_s: float) -> GroupState:
        """Return the state of one group, or raise UnknownGroup."""
        connection = self._core.session.connection(timeout_s)
        try:
            state = decode_state(connection.get_state(name, timeout_s))
        except LimitExceeded as error:
            # The callers retry after LeaderLost, and should also retry while the leader is busy.
            raise LeaderLost(f"the leader is too busy to answer: {error}") from None
        group = state.groups.get(name)
        if group is None:
            raise UnknownGroup(f"no worker of group {name} has joined")
        return group

    def _begin_write(
        self, target: Blocks, buffers: Sequence[Any], timeout_s: float, priority: int
    ) -> Write:
        check_blocks(target)
        header = WriteRequest(
            request_id=self._core.new_request_id(), priority=check_priority(priority)
        )
        self._core.bind_attachments(header, target.group, target.pool)
        return Write(self._core.session, header, target, buffers, timeout_s)

    def _begin_read(self, source: Blocks, timeout_s: float, priority: int) -> Read:
        check_blocks(source)
        request = ReadRequest(
            request_id=self._core.new_request_id(), priority=check_priority(priority)
        )
        self._core.bind_attachments(request, source.group, source.pool)
        return Read(self._core.session, request, source, timeout_s)

    def _send_handoff(
        self,
        handoff_id: str,
        request: HandoffRequest,
        blocks: Blocks,
        decode: ResultDecoder[T],
        timeout_s: float,
        priority: int = 0,
    ) -> TransferFuture[T]:
        request.handoff_id = check_id(handoff_id, "handoff")
        pools = (blocks.pool,) if len(blocks) else ()
        return self._core.send_request(request, decode, timeout_s, priority, blocks.group, pools)


def _optional_count(value: int | None, what: str) -> int | None:
    return None if value is None else check_int(value, what, maximum=MAX_UINT32)
