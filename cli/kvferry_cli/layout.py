"""`kvferry layout`: shows the block size that a model needs, to help with sizing pools."""

from dataclasses import asdict

from kvferry.daemon.settings import StartupError, format_size
from kvferry_cli.output import OutputSettings, print_json
from kvferry_worker.settings import ModelSettings


class LayoutSettings(OutputSettings, ModelSettings):
    """The flags of `kvferry layout`."""


def run(settings: LayoutSettings) -> None:
    """Show the size and shape of one rank's share of a model's KV-cache block."""
    shape = settings.read_model()
    if shape is None:
        raise StartupError("give --model: a Hugging Face config.json, or its folder")
    if settings.as_json:
        print_json(asdict(shape) | {"ranks": settings.ranks})
        return
    segment_size = format_size(shape.block_bytes // shape.segments)
    tokens_per_gib = (1 << 30) * settings.block_tokens // shape.block_bytes
    print(f"model:  {shape.format.shape}, {shape.format.dtype}")
    print(f"ranks:  {settings.ranks}, each with {shape.kv_heads} of the KV heads")
    print(f"block:  {settings.block_tokens} tokens, {format_size(shape.block_bytes)} on each rank")
    print(f"layout: {shape.segments} segments of {segment_size}")
    print(f"1 GiB on each rank holds {tokens_per_gib:,} tokens")
