"""`kvferry transfer`: submits one transfer and waits for its result."""

import re
from dataclasses import asdict
from typing import Annotated

import numpy as np
import typer
from pydantic import Field

from kvferry import Blocks, InvalidRequest
from kvferry.daemon.settings import format_size
from kvferry.validation import limits
from kvferry_cli.connection import ClientSettings
from kvferry_cli.output import OutputSettings, print_json

_BLOCKS_PATTERN = re.compile(r"(?:([^/:]*)/)?([^/:]+):(.*)")
_RANGE_PATTERN = re.compile(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", re.ASCII)
_BLOCKS_SYNTAX = "[GROUP/]POOL:IDS, such as device:0-3,8; a range includes both ends"


class TransferSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry transfer`."""

    timeout: float = Field(
        limits.DEFAULT_TIMEOUT_S, description="Seconds until the transfer times out."
    )
    priority: int = Field(0, description="From -100 to 100. Higher priorities run first.")


def run(
    settings: TransferSettings,
    source: Annotated[str, typer.Argument(help=_BLOCKS_SYNTAX.replace("[", r"\["))],
    target: Annotated[str, typer.Argument(help="Written like SOURCE, with as many blocks.")],
) -> None:
    """Copy blocks from one pool to another, on every rank."""
    source_blocks, target_blocks = parse_blocks(source), parse_blocks(target)
    with settings.client() as client:
        future = client.transfer(
            source_blocks, target_blocks, timeout=settings.timeout, priority=settings.priority
        )
        result = future.result()
    if settings.as_json:
        print_json(asdict(result) | {"bytes": result.bytes})
    else:
        print(
            f"copied {len(source_blocks):,} blocks on {len(result.ranks)} ranks:"
            f" {format_size(result.bytes)} in {result.seconds * 1e3:.2f} ms"
        )


def parse_blocks(text: str) -> Blocks:
    """Parse text such as "decode/host:0-3,8", or raise `InvalidRequest`."""
    match = _BLOCKS_PATTERN.fullmatch(text.strip())
    if match is None:
        raise InvalidRequest(f"{text!r:.60} does not have the form {_BLOCKS_SYNTAX}")
    group, pool, id_list = match.groups()
    ranges = [_parse_range(part) for part in id_list.split(",") if part.strip()]
    # The count is checked first, because a huge range would exhaust memory as an array.
    limits.IDS_PER_TRANSFER.check(sum(map(len, ranges)))
    arrays = [np.arange(ids.start, ids.stop) for ids in ranges]
    return Blocks(pool, np.concatenate(arrays) if arrays else [], group or "")


def _parse_range(text: str) -> range:
    if match := _RANGE_PATTERN.fullmatch(text):
        first, last = int(match[1]), int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise InvalidRequest(f"{text!r:.60} is not an id, or an ascending range of ids such as 0-3")
