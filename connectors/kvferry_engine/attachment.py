"""Keeps one rank's KV cache attached to its worker, and fences that worker on request.

A transfer that ends unsettled may still be running in a worker that is frozen or cut off, so the
engine must not reuse its blocks yet. Attachment generations say when it may:

1. The scheduler notices the unsettled transfer of generation n, and asks for generation n + 1.
2. Each rank fences its worker: it detaches the memory, and waits for proof that the worker has
   stopped or died.
3. The rank reports generation n + 1, and attaches the memory again under that generation's pool
   name. A late command from generation n names the old pool, so it cannot reach the memory.
4. When every rank has reported n + 1, the scheduler releases the transfer's blocks.

An engine that sleeps may get other physical memory at the same addresses. So `suspend` starts a new
generation too, and a worker that still maps the old memory has it under a name that nobody uses.

The memory is attached with the engine's identity, which makes rolling upgrades work as in
docs/groups.md. Daemons of version 0.1 know of no identity, and keep their first format for ever.
"""

import contextlib
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Self

from kvferry import (
    Attachment,
    Client,
    Format,
    FormatMismatch,
    FullAttention,
    GroupState,
    KvferryError,
    LeaderLost,
    LimitExceeded,
    RecurrentState,
    Shard,
    SlidingWindow,
)
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry_engine.logs import log

# The engine waits this long for its first attachment, and then starts without kvferry.
_STARTUP_TIMEOUT_S = 10
# An engine that is going to sleep or waking up waits this long for its worker.
_SLEEP_TIMEOUT_S = 5
_RETRY_DELAY_S = 1
# This is long because a worker could still map the memory after an attach has timed out, and there
# would then be no connection on which to fence it.
_ATTACH_TIMEOUT_S = 3600


@dataclass(frozen=True)
class PoolNames:
    """The names under which an engine's ranks attach their memory, one for each generation."""

    prefix: str

    @classmethod
    def unique(cls, engine: str) -> Self:
        """Return names that start with `engine`, and that no other engine in the group uses."""
        return cls(f"{engine}-{secrets.token_hex(8)}")

    def for_generation(self, generation: int) -> str:
        """Return the name of the pool in this attachment generation."""
        return f"{self.prefix}.{generation}"


class AttachmentKeeper:
    """Owns one rank's attachment, and the thread that attaches it and fences its worker.

    `attachment_generation` rises only when no worker can touch the memory on behalf of an earlier
    generation. The engine's threads may read it and call the methods at any time. `suspend` and
    `resume` block for a few seconds at most, and the methods that take a timeout for that long.
    """

    def __init__(
        self,
        client: Client,
        pool_names: PoolNames,
        tensors: list[Any],
        format: Format,
        *,
        group: str,
        rank: int,
        ranks: int,
        layer_groups: Sequence[FullAttention | SlidingWindow | RecurrentState] = (),
        shards: Sequence[Shard] = (),
        replicas: Sequence[int] = (),
    ) -> None:
        """Start attaching `tensors`, and wait a while for the first attempt.

        The format's `model_id` is the engine's identity. `layer_groups` are those that its
        `CacheConnection` gets. Without them, a group whose cache has others does not change.
        `shards` and `replicas` are as in `Client.attach`.

        Raise KvferryError if that attempt fails, for example because the group's operator has fixed
        another format or the memory cannot be shared. If the leader or the worker is not there yet,
        or an engine of another format is using the group, return, and attach when that has changed.
        """
        self.attachment_generation = 0
        self._requested_generation = 0
        self._client = client
        self._pool_names = pool_names
        self._tensors = tensors
        self._format, self._layer_groups = format, layer_groups
        self._shards, self._replicas = shards, replicas
        self._group, self._rank, self._ranks = group, rank, ranks
        # The identity and the model id with which the memory was last attached.
        self._ids = "", ""
        self._is_waiting_for_format = False
        self._attachment: Attachment | None = None
        # This is notified when a generation or one of the flags below it changes.
        self._changed = threading.Condition()
        self._closed = self._is_suspended = False
        # Whether the engine has slept since the current attempt to attach began.
        self._has_slept = False
        self._first_attempt: Future[None] = Future()
        threading.Thread(target=self._run, name="kvferry-keep-attached", daemon=True).start()
        try:
            self._first_attempt.result(_STARTUP_TIMEOUT_S)
        except TimeoutError:
            log.warning(
                "kvferry could not attach rank %d within %d s (is the leader up, have the workers"
                " of group %s joined, and are they changing their format?); serving without it"
                " until it can",
                rank,
                _STARTUP_TIMEOUT_S,
                group,
            )
        except KvferryError as error:
            self.close()
            message = f"kvferry cannot attach rank {rank}: {error}"
            if isinstance(error, FormatMismatch):
                message = (
                    f"kvferry's group {group} refuses this engine: {error}. Give the engine another"
                    f" group, whose workers need --ranks {ranks}, and no --model or --block-bytes"
                )
            raise type(error)(message, **error.metadata) from None

    def request_generation(self, generation: int) -> None:
        """Start fencing the worker, unless this generation has been requested before."""
        if generation > self._requested_generation:
            with self._changed:
                self._requested_generation = generation
                self._changed.notify_all()

    def wait_for_generation(self, generation: int, timeout_s: float | None) -> bool:
        """Wait until a generation that was requested has been reached, and return whether it is."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.attachment_generation >= generation, timeout_s
            )

    def ping(self, timeout_s: float) -> bool:
        """Return whether a worker has the memory, and answers within this time."""
        attachment = self._attachment
        return attachment is not None and attachment.ping(timeout_s)

    def suspend(self) -> None:
        """Detach the memory until `resume`, so that the engine can free it."""
        with self._changed:
            if self._is_suspended:
                return
            self._is_suspended = self._has_slept = True
            self._requested_generation += 1
            self._changed.notify_all()
            released = self._changed.wait_for(
                lambda: self.attachment_generation == self._requested_generation, _SLEEP_TIMEOUT_S
            )
        if not released:
            log.warning(
                "kvferry's worker of rank %d has not answered within %d s. The KV cache's memory"
                " stays in use until that worker answers or exits",
                self._rank,
                _SLEEP_TIMEOUT_S,
            )

    def resume(self) -> int:
        """Attach the memory again after `suspend`, and return the generation that it is in.

        The scheduler must get that number to `CacheConnection.resume` before it loads anything.
        """
        with self._changed:
            if self._is_suspended:
                self._is_suspended, self._first_attempt = False, Future()
                self._changed.notify_all()
        # The background thread logs any error, and keeps trying.
        wait([self._first_attempt], _SLEEP_TIMEOUT_S)
        return self._requested_generation

    def close(self) -> None:
        """Tell the background thread to detach the memory and end."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while attachment := self._attach():
            self._fence_on_request(attachment)
            self._attachment = None
            # The memory may be attached again only after the worker has stopped or died.
            while not (self._closed or attachment.close(_ATTACH_TIMEOUT_S)):
                pass

    def _attach(self) -> Attachment | None:
        """Try to attach until it works. Return None if the keeper is closed first."""
        retry, errors = self._new_retry(), RepeatedErrors()
        while self._wait_until_awake():
            with errors.log_and_suppress(log.logger, f"kvferry cannot attach rank {self._rank}"):
                try:
                    if attachment := self._try_to_attach():
                        self._attachment = attachment
                        self._unblock_engine()
                        return attachment
                except KvferryError as error:
                    if not self._first_attempt.done():
                        self._first_attempt.set_exception(error)
                    if not self._closed:
                        raise
            retry.pause()
        return None

    def _wait_until_awake(self) -> bool:
        """Wait while the keeper is suspended. Return False if it is closed."""
        with self._changed:
            while not self._closed:
                # No worker has the memory now, which is all that a fence would prove.
                self.attachment_generation = self._requested_generation
                self._changed.notify_all()
                if not self._is_suspended:
                    self._has_slept = False
                    return True
                self._changed.wait()
        return False

    def _try_to_attach(self) -> Attachment | None:
        """Attach the memory, or return None if this rank has no worker yet or must wait."""
        group = self._find_group()
        if group is None:
            return None
        if group.ranks != self._ranks:
            raise FormatMismatch(
                f"it has {group.ranks} ranks, and the engine has {self._ranks}", field="ranks"
            )
        if self._rank not in group.workers:
            return None
        identity, model_id = self._ids = self._choose_ids(group)
        try:
            attachment = self._client.attach(
                self._pool_names.for_generation(self.attachment_generation),
                self._tensors,
                group=self._group,
                rank=self._rank,
                format=replace(self._format, model_id=model_id),
                identity=identity,
                # Daemons that accept no identity know of none of these.
                layer_groups=self._layer_groups if identity else (),
                shards=self._shards if identity else (),
                replicas=self._replicas if identity else (),
                timeout=_ATTACH_TIMEOUT_S,
            )
        except FormatMismatch as error:
            if "waiting" not in error.metadata:
                raise
            if error.metadata["waiting"] == "engines":
                self._on_other_format_in_use(error)
            return None
        self._is_waiting_for_format = False
        if self._rank == 0 and model_id != self._format.model_id:
            log.warning(
                "kvferry's group %s keeps the model id %s, which differs from this engine's (%s)."
                " Caching in this group works, but until its leader and workers are upgraded,"
                " remote hits and handoffs work only with groups that have the same model id",
                self._group,
                model_id,
                self._format.model_id,
            )
        return attachment

    def _choose_ids(self, group: GroupState) -> tuple[str, str]:
        """Return the identity and the model id to attach with. This rank must have a worker."""
        identity = self._format.model_id
        if identity and group.workers[self._rank].accepts_identity:
            return identity, identity
        # An engine with other weights may have given the group its model id. Adopting that id is
        # safe, because every key includes the identity of this engine's own weights.
        return "", group.format.model_id or identity

    def _on_other_format_in_use(self, error: FormatMismatch) -> None:
        """Let the engine serve while another format has the group, and say so once."""
        if self._rank == 0 and not self._is_waiting_for_format:
            log.warning(
                "serving without kvferry for now, because %s. The group changes to this engine's"
                " format by itself once no other engine is attached",
                error,
            )
        self._is_waiting_for_format = True
        self._unblock_engine()

    def _unblock_engine(self) -> None:
        """End the wait in the constructor, or in `resume`."""
        if not self._first_attempt.done():
            self._first_attempt.set_result(None)

    def _fence_on_request(self, attachment: Attachment) -> None:
        """Fence the worker whenever a later generation is requested.

        Return when the keeper is closed or suspended, or when this attachment can never attach
        again.
        """
        retry, check_errors, fence_errors = self._new_retry(), RepeatedErrors(), RepeatedErrors()
        cannot_check = f"kvferry cannot check the group of rank {self._rank}"
        cannot_fence = f"kvferry cannot fence the worker of rank {self._rank}"
        while not self._closed:
            with check_errors.log_and_suppress(log.logger, cannot_check):
                if self._ids_changed(attachment):
                    return
            generation = self._wait_for_request(_RETRY_DELAY_S)
            if self._has_slept:
                return
            if generation > self.attachment_generation:
                has_waited = False
                with fence_errors.log_and_suppress(log.logger, cannot_fence):
                    pool = self._pool_names.for_generation(generation)
                    if attachment.fence(_RETRY_DELAY_S, pool=pool):
                        with self._changed:
                            self.attachment_generation = generation
                            self._changed.notify_all()
                    has_waited = True
                if not has_waited:
                    retry.pause()

    def _ids_changed(self, attachment: Attachment) -> bool:
        """Return whether the group has restarted, with another model id or another version.

        An attachment reconnects by itself, but only with the identity and model id that it has.
        """
        with contextlib.suppress(KvferryError):
            if not attachment.attached and (group := self._find_group()):
                return self._rank in group.workers and self._choose_ids(group) != self._ids
        return False

    def _find_group(self) -> GroupState | None:
        """Return the group's state, or None if it has no worker or the leader is down or busy."""
        with contextlib.suppress(LeaderLost, LimitExceeded):
            return self._client.state().groups.get(self._group)
        return None

    def _wait_for_request(self, timeout_s: float) -> int:
        """Wait until a fence is due or the keeper is closed. Return the requested generation."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self._requested_generation > self.attachment_generation,
                timeout_s,
            )
            return self._requested_generation

    def _wait_for_close(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._closed, timeout_s)

    def _new_retry(self) -> Retry:
        return Retry([_RETRY_DELAY_S], wait=self._wait_for_close)
