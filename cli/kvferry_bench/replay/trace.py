"""Reads a trace of requests from a JSON Lines file.

A line can be one request, with an id for each of its blocks in `hash_ids`, as in Mooncake's and
Bailian's traces. It can also be a session with a list of `requests`, as in WEKA's traces of agents.
"""

import itertools
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_lines
from kvferry.validation import limits

# A trace has an array for each request, with an id for each block. An id identifies the whole
# prefix that ends with its block.
Trace = list[NDArray[np.uint64]]

_MAX_TOTAL_BLOCKS = 200_000_000
_MAX_LINES = _MAX_REQUESTS = 10_000_000
_MAX_LINE_BYTES = 256 << 20  # A session repeats its whole history in each of its requests.
_GLOBAL_SCOPE = 0  # A line whose ids are local has its line number as its scope.


def read_trace(path: Path) -> Trace:
    """Return the file's requests in the order in which it lists them."""
    trace, scopes, total_blocks = [], [], 0
    for number, line in enumerate(read_lines(path, _MAX_LINE_BYTES), 1):
        try:
            _check_count(number, _MAX_LINES, "lines")
            for scope, ids in _read_line(line, number):
                trace.append(ids)
                scopes.append(scope)
                total_blocks += len(ids)
                _check_count(len(trace), _MAX_REQUESTS, "requests")
                _check_count(total_blocks, _MAX_TOTAL_BLOCKS, "blocks")
        except ValueError as error:
            raise StartupError(f"{path}, line {number}: {error}") from None
        except RecursionError:
            raise StartupError(f"{path}, line {number}: the JSON is nested too deeply") from None
    if not total_blocks:
        raise StartupError(f"{path} has no request with a block")
    if not _ids_identify_prefixes(trace, scopes):
        for ids, scope in zip(trace, scopes, strict=True):
            ids[:] = _chain_hashes(ids.tolist(), scope)
    return trace


def truncate_to_call_limit(trace: Trace) -> Trace:
    """Return each request cut to the number of blocks that one lookup or store may have."""
    return [ids[: limits.BLOCKS_PER_CACHE_CALL.maximum] for ids in trace]


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the trace exceeds the limit of {limit:,} {what}; replay a part of it")


def _read_line(line: str, number: int) -> Iterator[tuple[int, NDArray[np.uint64]]]:
    """Yield each request's scope and ids. Equal ids are the same block only within one scope."""
    # Concatenated files can have a byte-order mark or an end-of-file mark at each join.
    line = line.strip().strip("\ufeff\x1a").strip()
    if not line:
        return
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"the line is not JSON ({error.msg}, at column {error.colno}); each line must be one"
            " object"
        ) from None
    scope = record.get("hash_id_scope") if isinstance(record, dict) else None
    if scope not in (None, "global", "local"):
        raise ValueError(f"hash_id_scope must be local or global, not {scope!r:.40}")
    for ids in _read_requests(record):
        yield number if scope == "local" else _GLOBAL_SCOPE, ids


def _read_requests(record: object) -> Iterator[NDArray[np.uint64]]:
    """Yield the ids of a request, or of each request of a session and of its subagents."""
    fields = record if isinstance(record, dict) else {}
    ids, requests = fields.get("hash_ids"), fields.get("requests")
    if not isinstance(ids, list) and not isinstance(requests, list):
        raise ValueError("expected an object with a list named hash_ids or requests")
    # Tools that write tables give every record both keys, and leave one of them empty.
    if isinstance(ids, list) and (ids or not isinstance(requests, list)):
        yield np.fromiter(map(_read_id, ids), np.uint64, len(ids))
    elif isinstance(requests, list):
        for number, request in enumerate(requests, 1):
            try:
                yield from _read_requests(request)
            except ValueError as error:
                raise ValueError(f"request {number}: {error}") from None


def _read_id(value: object) -> int:
    """Return one element of `hash_ids` as an unsigned 64-bit integer.

    Hashes are signed in some languages, and some tools write 7 as 7.0 or as "7".
    """
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        value = int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        value = int(value)
    if type(value) is not int or not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"hash_ids must be whole numbers of 64 bits, not {value!r:.40}")
    return value % (1 << 64)


def _ids_identify_prefixes(trace: Trace, scopes: list[int]) -> bool:
    """Return whether each id always follows the same id, and so already identifies a prefix."""
    predecessors: dict[int, int] = {}
    for request, scope in zip(trace, scopes, strict=True):
        ids = request.tolist()
        start_marker = -1 - scope  # No real id is negative.
        previous_ids = [start_marker, *ids][:-1]
        if list(map(predecessors.setdefault, ids, previous_ids)) != previous_ids:
            return False
    return True


def _chain_hashes(ids: list[int], scope: int) -> list[int]:
    """Hash each id with all those before it, as an engine does.

    A block's KV depends on the whole prefix, so equal content after another prefix is no hit.
    """

    def link(prefix: int, block: int) -> int:
        return xxhash.xxh3_64_intdigest(struct.pack("<QQ", prefix, block))

    return list(itertools.accumulate(ids, link, initial=scope))[1:]
