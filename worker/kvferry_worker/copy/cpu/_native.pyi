"""The C extension's functions. native.c implements them."""

from kvferry.validation.ids import Ids

def kernels() -> tuple[str, ...]:
    """Return the names of the kernels that this CPU can run, fastest first."""

def region(buffers: tuple[object, ...], segments: bytes, blocks: int, /) -> object:
    """Return a handle to the buffers and their layout, to pass to `copy`.

    `segments` has rows of four 64-bit numbers: buffer, offset, stride and length.
    """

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
    """Copy `length` bytes with the GIL released, using the kernel at that index of `kernels()`.

    Each start is an offset into the listed blocks, joined in the order of their ids.
    """
