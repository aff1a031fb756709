"""`kvferry cache reset` and `kvferry cache erase`: remove all cached blocks, or one tenant's."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kvferry import (
    CacheNotOpen,
    Cancelled,
    GroupNotReady,
    GroupState,
    IoError,
    KvferryError,
    LimitExceeded,
    UnknownGroup,
)
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import PREFIX, GroupName, format_size
from kvferry.protocol.retry import Retry
from kvferry.types.tenants import tenant_tag
from kvferry.v1.cache_pb2 import CacheRequest, Erase, EraseObjects, Reset
from kvferry.v1.transfer_pb2 import TransferResult
from kvferry.validation import limits
from kvferry_cli.connection import CALL_TIMEOUT_S, ClientSettings
from kvferry_cli.output import OutputSettings, print_json
from kvferry_cli.sources import ONLY_A_FLAG

_GROUPS_AT_ONCE = 32
_MAX_GROUPS_NAMED = 8
_BUSY_DELAY_S = 0.5

# By the name of a group or of an object store: how much was removed, or why that failed.
_Outcomes = dict[str, int | KvferryError]


class RemovalSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry cache reset` and `kvferry cache erase`."""

    # A worker's KVFERRY_GROUP must not narrow an erase, and an empty variable must not widen it.
    group: Annotated[GroupName | None, ONLY_A_FLAG] = Field(
        None, description="Act on this group, and not on all."
    )
    salt: Annotated[str | None, ONLY_A_FLAG] = Field(
        None, min_length=1, description="Remove only the blocks of the tenant with this cache salt."
    )
    yes: Annotated[bool, ONLY_A_FLAG] = Field(False, description="Do not ask first.")
    timeout: float = Field(
        limits.TIMEOUT_S.maximum,
        gt=0,
        le=limits.TIMEOUT_S.maximum,
        description="Seconds after which the work on one group or one object store is given up.",
    )

    @model_validator(mode="after")
    def _check_scope_is_clear(self) -> Self:
        if self.group is None and (group := os.environ.get(f"{PREFIX}GROUP")):
            raise ValueError(
                f"{PREFIX}GROUP is {group!r}, but only a flag can narrow this command. Give --group"
                f" for one group, or unset {PREFIX}GROUP for all groups"
            )
        return self

    @property
    def tenant(self) -> int:
        """The tenant tag of --salt, or 0 for all tenants."""
        return 0 if self.salt is None else tenant_tag(self.salt)


def run_reset(settings: RemovalSettings) -> None:
    """End all hits on what is cached now. The bytes stay on disk and in the object store."""
    _confirm(settings, "End all hits on", _find_groups(settings), "")

    def reset(group: str) -> int:
        try:
            return _call(settings, group, reset=Reset(tenant=settings.tenant)).cache.removed
        except CacheNotOpen:
            return 0

    _report(settings, _run_in_every_group(reset, settings), {})


def run_erase(settings: RemovalSettings) -> None:
    """End all hits on what is cached now, and remove the bytes from disk and the object store."""
    groups = _find_groups(settings)
    stores = _find_object_stores(groups)
    _confirm(settings, "Erase", groups, "".join(f", and in {url}" for url in stores))

    def erase(group: str) -> int:
        return _call(settings, group, erase=Erase(tenant=settings.tenant)).cache.removed

    def erase_objects(group: str) -> int:
        which = EraseObjects(tenant=settings.tenant, all_models=settings.group is None)
        return sum(rank.bytes for rank in _call(settings, group, erase_objects=which).ranks)

    by_group = _run_in_every_group(erase, settings)
    # The objects go last, when no group can upload those blocks any more.
    found = stores | _find_object_stores(_find_groups(settings))
    confirmed = {url: group for url, group in found.items() if settings.yes or url in stores}
    unconfirmed: _Outcomes = dict.fromkeys(
        found, Cancelled("not erased, since its group joined after you were asked")
    )
    _report(settings, by_group, unconfirmed | _run_each(erase_objects, confirmed))


def _call(settings: RemovalSettings, group: str, **call: Any) -> TransferResult:
    """Make one call on a group's cache. While the leader has no room for it, wait."""
    retry = Retry([_BUSY_DELAY_S], timeout_s=settings.timeout)
    while True:
        try:
            return settings.call_cache(
                CacheRequest(group=group, timeout_s=settings.timeout, **call)
            )
        except LimitExceeded:
            if not retry.pause():
                raise


def _find_groups(settings: RemovalSettings) -> dict[str, GroupState]:
    """Return the groups to act on, once all have had the time to join a new leader."""
    with settings.client() as client:
        for _ in Retry():
            if not (state := client.state(timeout=CALL_TIMEOUT_S)).just_started:
                break
    chosen = {name: each for name, each in state.groups.items() if settings.group in (None, name)}
    if not chosen:
        which = f"group {settings.group}" if settings.group else "any group"
        known = ", ".join(state.groups) or "none"
        raise UnknownGroup(f"no worker of {which} has joined; groups: {known}")
    return chosen


def _find_object_stores(groups: dict[str, GroupState]) -> dict[str, str]:
    """Return, by each store's URL, one group that can reach it. A ready one is preferred."""
    return {
        group.workers[0].object_store: group.name
        for group in sorted(groups.values(), key=lambda group: group.ready)
        if 0 in group.workers and group.workers[0].object_store
    }


def _run_in_every_group(remove: Callable[[str], int], settings: RemovalSettings) -> _Outcomes:
    """Call `remove` for each group, and for any that joins meanwhile and may have taken blocks."""
    outcomes: _Outcomes = {}
    while new := {name: name for name in _find_groups(settings) if name not in outcomes}:
        outcomes |= _run_each(remove, new)
    return outcomes


def _confirm(
    settings: RemovalSettings, verb: str, groups: dict[str, GroupState], other_places: str
) -> None:
    """Ask the operator, and raise Cancelled unless the answer is yes."""
    if settings.yes:
        return
    what = "all cached blocks, of every tenant,"
    if settings.salt is not None:
        what = "this tenant's cached blocks, and those of unknown tenants such as all of SGLang's,"
    names = ", ".join(groups) if len(groups) <= _MAX_GROUPS_NAMED else f"{len(groups)} groups"
    question = printable(f"{verb} {what} in {names}{other_places}? [y/N] ")
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Cancelled("nothing was removed. Answer y, or give --yes")


def _run_each(remove: Callable[[str], int], groups: dict[str, str]) -> _Outcomes:
    """Call `remove` with each value of `groups` in parallel, and return the outcomes by key.

    One failure stops no other call.
    """

    def try_to_remove(group: str) -> int | KvferryError:
        try:
            return remove(group)
        except KvferryError as error:
            return error

    with ThreadPoolExecutor(_GROUPS_AT_ONCE) as pool:
        return dict(zip(groups, pool.map(try_to_remove, groups.values()), strict=True))


def _report(settings: RemovalSettings, groups: _Outcomes, stores: _Outcomes) -> None:
    """Print each outcome, and raise if any is a failure."""
    if settings.as_json:
        print_json(
            {"groups": _as_json(groups, "blocks"), "object_stores": _as_json(stores, "bytes")}
        )
    else:
        _print_each(groups, "group", lambda blocks: f"{blocks:,} blocks")
        _print_each(stores, "object store", format_size)
    if failed := [name for name, each in (groups | stores).items() if not isinstance(each, int)]:
        message = f"blocks may be left in {', '.join(failed)}. Run this again once that is mended"
        if any(isinstance(each, GroupNotReady) for each in groups.values()):
            message += (
                ". If a group has gone for good, delete any disk files that it has left, and run"
                " `kvferry group forget`"
            )
        raise IoError(message)


def _as_json(outcomes: _Outcomes, unit: str) -> dict[str, dict[str, int | str]]:
    return {
        name: {f"removed_{unit}": each} if isinstance(each, int) else {"error": str(each)}
        for name, each in outcomes.items()
    }


def _print_each(outcomes: _Outcomes, kind: str, format_amount: Callable[[int], str]) -> None:
    for name, each in outcomes.items():
        text = f"{format_amount(each)} removed" if isinstance(each, int) else f"failed: {each}"
        print(printable(f"{kind} {name}: {text}"))
