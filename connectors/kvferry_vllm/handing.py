"""Prefill to decode, in vLLM's scheduler: one engine offers a request's blocks, and one takes them.

Whatever a request was told of is taken or declined, so that no sender waits in vain.
"""

import itertools
import logging
import secrets
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry import Blocks, TransferFuture
from kvferry_vllm.adapters import Adapters
from kvferry_vllm.handoff import Handoff, digest_of, wants
from kvferry_vllm.jobs import Job, Jobs
from kvferry_vllm.link import Link
from kvferry_vllm.prompts import Prompts

log = logging.getLogger("vllm.kvferry")

_ENDED_WELL = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED


class Offering:
    """The prefill engine's side. `manager` is vLLM's of the KV cache."""

    def __init__(
        self,
        link: Link,
        prompts: Prompts,
        adapters: Adapters,
        jobs: Jobs,
        manager: Any,
        timeout_s: float,
    ) -> None:
        self._link, self._prompts, self._adapters, self._jobs = link, prompts, adapters, jobs
        self._manager, self._timeout_s = manager, timeout_s
        # By request, with each layer group's first position.
        self._held: dict[str, tuple[Job, list[int]]] = {}

    def hold(self, request: Any) -> None:
        """Before it ends, since a window lets go of blocks that the receiver needs for the last
        token."""
        name = request.request_id
        if (
            name not in self._held
            and wants(request, "do_remote_decode")
            and request.max_tokens == 1
        ):
            end = -(-request.num_prompt_tokens // self._prompts.block_tokens)
            tables = self._manager.get_blocks(name).blocks
            held = [[block for block in table[:end] if not block.is_null] for table in tables]
            job = self._jobs.hold(list(itertools.chain(*held)))
            self._held[name] = job, [end - len(blocks) for blocks in held]

    def let_go(self, request: Any) -> None:
        if held := self._held.pop(request.request_id, None):
            self._jobs.drop(held[0])

    def offer(self, request: Any, adapter: str | None) -> dict[str, Any] | None:
        """Returns the parameters for a decode engine, if it has made an offer."""
        cache, tokens = self._link.cache, request.num_prompt_tokens
        ready = request.request_id in self._held and request.status in _ENDED_WELL
        if not (ready and cache and (prompt := self._prompts.of(request, adapter, tokens, ""))):
            self.let_go(request)
            return None
        job, firsts = self._held.pop(request.request_id)
        handoff = Handoff(
            secret=secrets.token_hex(16),
            tokens=tokens,
            firsts=firsts,
            digest=digest_of(prompt),
            was_reset=bool(self._prompts.fresh),
        )
        self._adapters.check(request.lora_request, partial(self._send, job, handoff, adapter))
        return handoff.to_params()

    def _send(self, job: Job, handoff: Handoff, adapter: str | None, checked: str | None) -> None:
        """Make the offer, if the request's adapter still has the name that is in its digest."""
        if checked == adapter and (cache := self._link.cache):
            source = Blocks(cache.pool, [block.block_id for block in job.blocks], cache.group)
            offer = partial(self._link.client.offer, handoff.id, source, timeout=self._timeout_s)
            self._jobs.start(job, offer, brief=False)
        else:
            self._jobs.drop(job)
        if job.future is None:
            # The receiver has been told of the offer, and would otherwise wait for it.
            self._link.decline(handoff.id)


class Taking:
    """The decode engine's side."""

    def __init__(self, link: Link, prompts: Prompts, jobs: Jobs, loads: bool) -> None:
        self._link, self._prompts, self._jobs, self._loads = link, prompts, jobs, loads
        self._expected: dict[str, Handoff] = {}  # by request, until taken or declined

    def expect(self, request: Any) -> None:
        if handoff := Handoff.of(request):
            self._expected[request.request_id] = handoff

    def verify(self, request: Any, adapter: str | None) -> None:
        """Decline the request's handoff unless it holds the KV that this engine would compute."""
        if (handoff := self.expected(request)) and not self._fits(request, adapter, handoff):
            name = request.request_id
            log.warning("request %s was prefilled with other tokens, weights or settings", name)
            self.decline(request)

    def expected(self, request: Any) -> Handoff | None:
        return self._expected.get(request.request_id)

    def take(self, request: Any, job: Job, tables: Any, positions: range) -> None:
        handoff, cache = self._expected[request.request_id], self._link.cache
        cells = [
            (g, at) for g, table in enumerate(tables) for at in positions if not table[at].is_null
        ]
        if not (cache and (places := handoff.places(cells, self._prompts.block_tokens))):
            self._jobs.drop(job)
            return
        target = Blocks(cache.pool, [tables[g][at].block_id for g, at in cells], cache.group)
        self._jobs.start(job, partial(self._link.client.take, handoff.id, target, places=places))
        if job.future:
            del self._expected[request.request_id]
            job.future.add_done_callback(partial(self._decline_if_failed, handoff))

    def decline(self, request: Any) -> None:
        if handoff := self._expected.pop(request.request_id, None):
            self._link.decline(handoff.id)

    def decline_all(self) -> None:
        while self._expected:
            self._link.decline(self._expected.popitem()[1].id)

    def _decline_if_failed(self, handoff: Handoff, take: TransferFuture[Any]) -> None:
        """A take that is refused or fails may leave the offer standing. Any thread may call it."""
        if take.exception():
            self._link.decline(handoff.id)

    def _fits(self, request: Any, adapter: str | None, handoff: Handoff) -> bool:
        if not self._loads or handoff.was_reset != bool(self._prompts.fresh):
            return False
        prompt = self._prompts.of(request, adapter, handoff.tokens, "")
        return bool(
            prompt and len(prompt) == handoff.tokens and digest_of(prompt) == handoff.digest
        )
