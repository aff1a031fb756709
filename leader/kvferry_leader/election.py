"""Competes with other leaders for a Kubernetes Lease, which gives its holder a term.

Every candidate reads the Lease several times within its duration. The holder writes it each time.
The others take it once it has not changed for that duration, by their own clocks. The API server
refuses a write that is based on an old read, so only one of them succeeds.

The holder's deadline counts from before its last successful write, and is shorter than the
duration. So it has stopped serving before anyone else may start, even if it hears nothing more.

The client library has an elector too. That one gives no term, goes by the wall clock, and waits
without limit for the API server, so only the library's calls on the Lease are used here.
"""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

import aiohttp
from kubernetes_asyncio import client, config
from kubernetes_asyncio.client.exceptions import ApiException

from kvferry.daemon.settings import StartupError
from kvferry.protocol.retry import RepeatedErrors
from kvferry_leader.term import Term

log = logging.getLogger("kvferry.leader")

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_API_ERRORS = ApiException, aiohttp.ClientError, OSError  # The last includes TimeoutError.
# These are shares of the Lease's duration.
_ATTEMPT_INTERVAL_SHARE = 1 / 7
_ATTEMPT_TIMEOUT_SHARE = 1 / 3
_SERVE_WITHOUT_RENEWAL_SHARE = 0.85
# A term is the Lease's time of creation, in seconds, times this, plus its count of holders.
_TERMS_PER_SECOND_OF_CREATION = 1_000_000


class Election:
    """Owns this process's candidacy and its `term`, which ends before anyone else's can start.

    `run` must be running for as long as a term is served.
    """

    def __init__(
        self, api: client.CoordinationV1Api, namespace: str, name: str, duration_s: int
    ) -> None:
        self.has_read_lease = False
        self._api, self._namespace, self._name, self._duration_s = api, namespace, name, duration_s
        # A restarted process must not take the Lease of its earlier self for its own.
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.term = Term(deadline=-math.inf)
        self._elected = asyncio.Event()
        # These are the Lease's last known holder and version, and when that version will expire.
        self._holder = self._version = ""
        self._expires_at = 0.0
        self._highest_term = 0

    async def run(self) -> None:
        """Try to take or renew the Lease at regular intervals, until cancelled."""
        errors = RepeatedErrors()
        while True:
            started_at = time.monotonic()
            try:
                async with asyncio.timeout(self._duration_s * _ATTEMPT_TIMEOUT_SHARE):
                    await self._take_or_renew(started_at)
                errors.reset()
            except _API_ERRORS as error:
                lost_race = getattr(error, "status", None) == HTTPStatus.CONFLICT
                problem = RuntimeError(_describe(error))
                if not lost_race and errors.is_new(problem):
                    log.warning(
                        "cannot use the Lease %s/%s: %s", self._namespace, self._name, problem
                    )
            next_at = started_at + self._duration_s * _ATTEMPT_INTERVAL_SHARE
            if started_at < self._expires_at:
                next_at = min(next_at, self._expires_at)
            await asyncio.sleep(next_at - time.monotonic())

    async def wait_until_elected(self) -> None:
        """Return once `term` is one that has not ended."""
        while time.monotonic() >= self.term.deadline:
            self._elected.clear()
            await self._elected.wait()

    async def resign(self) -> None:
        """Free the Lease if this process holds it, so that a standby need not wait."""
        self.term.deadline = -math.inf
        if self._holder == self._identity:
            with contextlib.suppress(*_API_ERRORS):  # The Lease then expires by itself.
                async with asyncio.timeout(self._duration_s * _ATTEMPT_TIMEOUT_SHARE):
                    lease = await self._read()
                    if self._holder == self._identity:
                        lease.spec.holder_identity = ""
                        await self._write(lease)

    async def _take_or_renew(self, started_at: float) -> None:
        """Make one attempt: renew the Lease, take it if it is free or has expired, or leave it."""
        lease, term = await self._read(), self.term
        is_ours = self._holder == self._identity
        if not (is_ours and lease.metadata.resource_version and _term_of(lease) == term.number):
            term.deadline = -math.inf
        if self._holder and not is_ours and time.monotonic() < self._expires_at:
            return

        is_renewal, spec = time.monotonic() < term.deadline, lease.spec
        spec.holder_identity, spec.lease_duration_seconds = self._identity, self._duration_s
        spec.renew_time = _now()
        if not is_renewal:
            spec.acquire_time = spec.renew_time
            spec.lease_transitions = self._count_transitions(lease) + 1
        lease = await self._write(lease)

        self._holder = self._identity
        deadline = started_at + self._duration_s * _SERVE_WITHOUT_RENEWAL_SHARE
        if not is_renewal:
            self.term = Term(_term_of(lease), deadline)
            self._highest_term = max(self._highest_term, self.term.number)
            self._elected.set()
        elif time.monotonic() < term.deadline:
            term.deadline = deadline

    def _count_transitions(self, lease: client.V1Lease) -> int:
        """Return the Lease's count of holders, as it was before any tool replaced the object."""
        count = int(lease.spec.lease_transitions or 0)
        if lease.metadata.creation_timestamp:
            lost = self._highest_term - _term_of(lease)
            count += lost if 0 < lost < _TERMS_PER_SECOND_OF_CREATION else 0
        return count

    async def _read(self) -> client.V1Lease:
        """Return the Lease, or a blank one if there is none, and note whether it has changed."""
        try:
            lease = await self._api.read_namespaced_lease(self._name, self._namespace)
        except ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            # If somebody has deleted it, its last holder may still be serving, and so is kept.
            lease = client.V1Lease(metadata=client.V1ObjectMeta(name=self._name))
        lease.spec = spec = lease.spec or client.V1LeaseSpec()
        if version := lease.metadata.resource_version or "":
            self._highest_term = max(self._highest_term, _term_of(lease))
            # A Lease that a tool has replaced has no duration, and its last holder may be serving.
            if spec.lease_duration_seconds:
                self._holder = spec.holder_identity or ""
        if version != self._version:
            self._version = version
            self._expires_at = time.monotonic() + (spec.lease_duration_seconds or self._duration_s)
        self.has_read_lease = True
        return lease

    async def _write(self, lease: client.V1Lease) -> client.V1Lease:
        if lease.metadata.resource_version:
            return await self._api.replace_namespaced_lease(self._name, self._namespace, lease)
        return await self._api.create_namespaced_lease(self._namespace, lease)


@contextlib.asynccontextmanager
async def join_election(lease: str, duration_s: int) -> AsyncIterator[Election]:
    """Yield a candidacy for `lease`, which is NAME or NAMESPACE/NAME, and resign afterwards."""
    namespace, _, name = lease.rpartition("/")
    try:
        if "KUBECONFIG" in os.environ:
            await config.load_kube_config(os.environ["KUBECONFIG"])
        else:
            config.load_incluster_config()
            namespace = namespace or _OWN_NAMESPACE.read_text().strip()
    except (config.ConfigException, OSError) as error:
        raise StartupError(
            f"--election kubernetes needs a pod's service account, or else KUBECONFIG: {error}"
        ) from None
    async with client.ApiClient() as connection:
        api = client.CoordinationV1Api(connection)
        election = Election(api, namespace or "default", name, duration_s)
        try:
            yield election
        finally:
            await election.resign()


def _now() -> datetime:
    """Return the time with some microseconds, since the API server refuses one that shows none."""
    now = datetime.now(UTC)
    return now.replace(microsecond=now.microsecond or 1)


def _term_of(lease: client.V1Lease) -> int:
    """Return the term of the Lease's holder. It rises even if the Lease is deleted and remade."""
    created_at = int(lease.metadata.creation_timestamp.timestamp())
    return created_at * _TERMS_PER_SECOND_OF_CREATION + int(lease.spec.lease_transitions or 0)


def _describe(error: Exception) -> str:
    """Return why a call to the API server failed, with the cure if one is known."""
    if isinstance(error, ApiException):
        is_forbidden = error.status == HTTPStatus.FORBIDDEN
        cure = ". The service account must be allowed to get and update it, or to create it if gone"
        return f"the API server answers {error.status} {error.reason}{cure if is_forbidden else ''}"
    return str(error) or "the API server does not answer"
