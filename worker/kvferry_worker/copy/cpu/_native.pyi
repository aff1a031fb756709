from kvferry.validation.ids import Ids

def kernels() -> tuple[str, ...]:
    """The kernels that this processor can run, fastest first."""

def region(buffers: tuple[object, ...], segments: bytes, blocks: int, /) -> object:
    """`segments` has rows of four 64-bit numbers: buffer, offset, stride and length."""

def copy(
    kernel: int,
    source: object,
    source_ids: Ids,
    source_start: int,
    target: object,
    target_ids: Ids,
    target_start: int,
    length: int,
    /,
) -> None:
    """A start counts bytes into the blocks of a list, joined in order."""
