"""`kvferry layout`: shows the block size that a model needs, to help with sizing pools."""

from collections import Counter
from dataclasses import asdict

from kvferry.daemon.settings import StartupError, format_size
from kvferry_cli.output import OutputSettings, print_json
from kvferry_worker.model.shape import BlockShape
from kvferry_worker.settings import ModelSettings


class LayoutSettings(OutputSettings, ModelSettings):
    """The flags of `kvferry layout`."""


def run(settings: LayoutSettings) -> None:
    """Show the size and shape of one rank's share of a model's KV-cache block."""
    shape = settings.read_model()
    if shape is None:
        raise StartupError("give --model: a Hugging Face config.json, or its folder")
    if settings.as_json:
        values = asdict(shape) | {"ranks": settings.ranks}
        del values["first_shards"]
        print_json(values)
        return
    segment_size = format_size(shape.block_bytes // shape.segments)
    block_tokens = shape.format.block_tokens
    print(f"model:  {shape.format.shape}, {shape.format.dtype}")
    print(f"ranks:  {settings.ranks}, each with {shape.kv_heads} of the KV heads")
    print(f"block:  {block_tokens} tokens, {format_size(shape.block_bytes)} on each rank")
    print(f"layout: {shape.segments} segments of {segment_size}")
    if len(shape.layer_groups) > 1:
        _print_layer_groups(shape)
    besides = ", less the states" if shape.state_bytes else ""
    print(f"1 GiB on each rank holds {(1 << 30) // shape.token_bytes:,} tokens{besides}")
    if (replicas := shape.replicas) > 1:
        print(f"{replicas} ranks have the same bytes, so --stripe-width {replicas} multiplies that")


def _print_layer_groups(shape: BlockShape) -> None:
    """Show the layer groups, with equal ones on one line, and what a prefix takes of a pool."""
    label = "groups:"
    for group, count in Counter(shape.layer_groups).items():
        kind = f"{group.kind} of {group.window_tokens}" if group.window_tokens else group.kind
        print(f"{label:7} {count} x {kind}: {group.layers} layers, {group.block_tokens} tokens")
        label = ""
    print(f"token:  {format_size(shape.token_bytes)} on each rank")
    print(f"state:  {format_size(shape.state_bytes)} on each rank, wherever a hit can end")
