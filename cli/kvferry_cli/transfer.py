"""`kvferry transfer`."""

import re
from dataclasses import asdict
from typing import Annotated

import numpy as np
import typer
from pydantic import Field

from kvferry import Blocks, InvalidRequest
from kvferry.daemon.settings import format_size
from kvferry.validation import limits
from kvferry_cli.calling import CallerSettings, OutputSettings, print_json

_BLOCKS = re.compile(r"(?:([^/:]*)/)?([^/:]+):(.*)")
_RANGE = re.compile(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", re.ASCII)
_FORM = "[GROUP/]POOL:IDS, such as device:0-3,8; a range includes both ends"


class TransferSettings(OutputSettings, CallerSettings):
    timeout: float = Field(limits.DEFAULT_TIMEOUT_S, description="Seconds until the deadline.")
    priority: int = Field(0, description="From -100 to 100; higher goes first.")


def run(
    settings: TransferSettings,
    source: Annotated[str, typer.Argument(help=_FORM.replace("[", r"\["))],
    target: Annotated[str, typer.Argument(help="As SOURCE, and as many blocks.")],
) -> None:
    """Copy blocks from one pool to another, on every rank."""
    ends = parse_blocks(source), parse_blocks(target)
    with settings.client() as client:
        future = client.transfer(*ends, timeout=settings.timeout, priority=settings.priority)
        result = future.result()
    if settings.as_json:
        print_json(asdict(result) | {"bytes": result.bytes})
    else:
        print(
            f"copied {len(ends[0]):,} blocks on {len(result.ranks)} ranks:"
            f" {format_size(result.bytes)} in {result.seconds * 1e3:.2f} ms"
        )


def parse_blocks(text: str) -> Blocks:
    if (match := _BLOCKS.fullmatch(text.strip())) is None:
        raise InvalidRequest(f"{text!r:.60} is not {_FORM}")
    group, pool, ids = match.groups()
    ranges = [_parse_range(part) for part in ids.split(",") if part.strip()]
    limits.IDS_PER_TRANSFER.check(sum(map(len, ranges)))
    arrays = [np.arange(ids.start, ids.stop) for ids in ranges]
    return Blocks(pool, np.concatenate(arrays) if arrays else [], group or "")


def _parse_range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if match and (ids := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return ids
    raise InvalidRequest(f"{text!r:.60} is not an id, or a rising range of ids such as 0-3")
