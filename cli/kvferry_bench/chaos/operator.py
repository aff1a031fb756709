"""Makes an operator's calls on a group under load: resets, erases and drains."""

import random
from typing import Any

from kvferry import KvferryError
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.stubs import call_cache
from kvferry.types.tenants import tenant_tag
from kvferry.v1.cache_pb2 import CacheRequest, Erase, EraseObjects, Reset
from kvferry_bench.workloads.cache import CacheWorkload
from kvferry_bench.workloads.checker import TIMEOUT_S, Checker

# These are the chances that a round does each thing.
_REMOVAL_PROBABILITY = 0.03
_DRAIN_PROBABILITY = 0.02
_DRAIN_S = 0.5


def call_group(leader: str, group: str, **call: Any) -> None:
    """Make a call on a group's cache, and wait until it has ended."""
    call_cache(Endpoint(leader), CacheRequest(group=group, timeout_s=TIMEOUT_S, **call))


class OperatorWorkload:
    """Runs a tenant's cache workload, and now and then removes its blocks or drains its group.

    No other group may store blocks of that tenant. Drains and uploads still carry them elsewhere,
    and they must not come back after a removal.
    """

    def __init__(self, checker: Checker, leader: str, tenant: CacheWorkload, seed: int) -> None:
        self._checker, self._leader, self._tenant = checker, leader, tenant
        self._random = random.Random(seed)
        self._has_object_store = bool(checker.group.workers[0].object_store)
        self._must_remove = False

    def run_round(self) -> None:
        """Perhaps remove blocks and start or cancel a drain, and then serve some prompts."""
        # A failed removal may or may not have happened, so it is repeated until one succeeds.
        self._must_remove |= self._random.random() < _REMOVAL_PROBABILITY
        try:
            if self._must_remove:
                self._remove()
            self._start_or_cancel_drain()
        except KvferryError as error:
            self._checker.count_error(error)
        if not self._must_remove:
            self._tenant.run_round()

    def _remove(self) -> None:
        """Reset or erase the group's cache, for this tenant or for all."""
        group, tag = self._checker.group.name, tenant_tag(self._tenant.salt)
        tenant = self._random.choice([tag, tag, 0])
        name, call = self._random.choice([("reset", Reset), ("erase", Erase)])
        call_group(self._leader, group, **{name: call(tenant=tenant)})
        self._must_remove = False
        self._tenant.weights_version += 1
        self._checker.outcomes[name] += 1
        if name == "erase" and self._has_object_store:
            call_group(self._leader, group, erase_objects=EraseObjects(tenant=tag, all_models=True))

    def _start_or_cancel_drain(self) -> None:
        """Start a drain, or end one, so that most groups can receive another's at any time."""
        client, group = self._checker.client, self._checker.group.name
        chance = self._random.random()
        if chance < _DRAIN_PROBABILITY:
            self._checker.result(client.drain(group, time_limit=_DRAIN_S, timeout=TIMEOUT_S))
            self._checker.outcomes["drain"] += 1
        elif chance < 10 * _DRAIN_PROBABILITY:
            self._checker.result(client.cancel_drain(group, timeout=TIMEOUT_S))
