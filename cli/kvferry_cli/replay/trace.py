"""Reads a request trace in Mooncake's format: a JSON object a line, with its blocks as hash_ids."""

import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvferry import limits
from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_lines

Trace = list[NDArray[np.uint64]]  # for each request, an id for each block

_MAX_REFERENCES = 200_000_000


def read_trace(path: Path) -> Trace:
    trace, references = [], 0
    for number, line in enumerate(read_lines(path), 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if line := line.strip().strip("\ufeff\x1a").strip():
            try:
                trace.append(_read_request(line))
            except ValueError as error:
                raise StartupError(f"{path}, line {number}: {error}") from None
            if (references := references + len(trace[-1])) > _MAX_REFERENCES:
                raise StartupError(f"{path} has more than the limit of {_MAX_REFERENCES:,} blocks")
    if not references:
        raise StartupError(f"{path} has no request with a block")
    return trace


def _read_request(line: str) -> NDArray[np.uint64]:
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, at column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(ids, list):
        raise ValueError("expected an object with a list named hash_ids")
    if len(ids) > limits.BLOCKS_PER_CACHE_CALL.maximum:
        raise ValueError(f"it has more than {limits.BLOCKS_PER_CACHE_CALL.maximum:,} blocks")
    words = [_read_id(value) for value in ids]
    if len(set(words)) < len(words):
        raise ValueError("an id occurs twice, though each must name the whole prefix up to it")
    return np.array(words, np.uint64)


def _read_id(value: object) -> int:
    """Hashes are signed in some languages, and some tools write 7 as 7.0 or as "7"."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        value = int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        value = int(value)
    if type(value) is not int or not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"hash_ids must be whole numbers of 64 bits, not {value!r:.40}")
    return value % (1 << 64)
