"""Keeps one rank's KV cache attached, whatever comes and goes.

Moving to a later era is the fence: the memory is taken back, with the worker's proof that it has
stopped or died, and only then lent under the next name.
"""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from kvferry import Attachment, Client, Format, FormatMismatch, GroupState, KvferryError, LeaderLost
from kvferry_vllm.retrying import Attempts

log = logging.getLogger("vllm.kvferry")

_START_PATIENCE_S = 10
_RETRY_AFTER_S = 1
# A handshake that was given up could still lend the memory, with no proof to be had.
_ATTACH_TIMEOUT_S = 3600


class Lender:
    """Owns one rank's attachment, and the thread that fences it and attaches it again."""

    def __init__(
        self,
        client: Client,
        place: tuple[str, int, int],
        pool_in: Callable[[int], str],
        views: list[Any],
        format: Format,
    ) -> None:
        """`place` is a group, a rank and the count of ranks. Raises if it is refused at once."""
        self.era = self._wanted = 0
        self._client, (self._group, self._rank, self._ranks) = client, place
        self._pool_in, self._views, self._format = pool_in, views, format
        self._changed = threading.Condition()
        self._closed = False
        self._first_answer: Future[None] = Future()
        threading.Thread(target=self._run, name="kvferry-lend", daemon=True).start()
        try:
            self._first_answer.result(_START_PATIENCE_S)
        except TimeoutError:
            log.warning("kvferry has no worker for rank %d yet; serving without it", self._rank)
        except KvferryError as error:
            self.close()
            raise type(error)(
                f"kvferry's group {self._group} refuses this engine: {error}. Its workers need"
                f" --ranks {self._ranks}, no --model or --block-bytes, and no blocks of another"
                " format (see --disk-reset)"
            ) from None

    def move_to(self, era: int) -> None:
        if era > self._wanted:
            with self._changed:
                self._wanted = era
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while attachment := self._attach():
            self._stay_attached(attachment)
            while not (self._closed or attachment.close(_ATTACH_TIMEOUT_S)):
                pass

    def _stay_attached(self, attachment: Attachment) -> None:
        """Fence the worker whenever a later era is wanted, until closed or shut out."""
        checks = Attempts(f"kvferry cannot check the group of rank {self._rank}")
        fences = Attempts(f"kvferry cannot fence the worker of rank {self._rank}")
        while not self._closed:
            with checks.attempt():
                if self._is_shut_out(attachment):
                    return
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or self._wanted > self.era, _RETRY_AFTER_S
                )
            if (era := self._wanted) > self.era:
                with fences.attempt():
                    if attachment.fence(_RETRY_AFTER_S, pool=self._pool_in(era)):
                        self.era = era
                    continue
                self._pause()

    def _pause(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed, _RETRY_AFTER_S)

    def _is_shut_out(self, attachment: Attachment) -> bool:
        """The group has started afresh, and an engine of other weights has named it."""
        with contextlib.suppress(KvferryError):
            if not attachment.attached and (group := self._find_group()):
                return group.format.model_id not in ("", self._model_id)
        return False

    def _find_group(self) -> GroupState | None:
        with contextlib.suppress(LeaderLost):
            return self._client.state().groups.get(self._group)
        return None

    def _attach(self) -> Attachment | None:
        attempts = Attempts(f"kvferry cannot attach rank {self._rank}")
        while not self._closed:
            # No worker has the memory now, which is all that a fence would prove.
            self.era = self._wanted
            with attempts.attempt():
                try:
                    if attachment := self._try_to_attach():
                        if not self._first_answer.done():
                            self._first_answer.set_result(None)
                        return attachment
                except KvferryError as error:
                    if not self._first_answer.done():
                        self._first_answer.set_exception(error)
                    if not self._closed:
                        raise
            self._pause()
        return None

    def _try_to_attach(self) -> Attachment | None:
        """None while there is no worker. Keys name the weights too, so it may have another's."""
        if (group := self._find_group()) is None:
            return None
        if group.ranks != self._ranks:
            raise FormatMismatch(f"it has {group.ranks} ranks")
        if self._rank not in group.workers:
            return None
        self._model_id = group.format.model_id or self._format.model_id
        return self._client.attach(
            self._pool_in(self.era),
            self._views,
            group=self._group,
            rank=self._rank,
            format=replace(self._format, model_id=self._model_id),
            timeout=_ATTACH_TIMEOUT_S,
        )
