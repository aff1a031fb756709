"""Shares GPU memory that was made with the driver's virtual-memory API.

That API separates addresses from memory. A process reserves a range of addresses, creates physical
allocations with cuMemCreate, and maps them into the range, so one tensor may span several. They
have no CUDA IPC handle, but each can be exported as a file descriptor if it was created to be.

The driver frees an allocation only when no process has a handle, a descriptor or a mapping of it.
So nothing here keeps a handle, and a descriptor stays open only while it is being sent.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvferry.errors import InvalidLayout, IoError
from kvferry.memory import cuda
from kvferry.validation import limits

_exported_descriptors: set[int] = set()


def _close_inherited_descriptors() -> None:
    """Close a forked child's copies of the descriptors, which would keep the memory allocated."""
    while _exported_descriptors:
        os.close(_exported_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)


class Mapping(NamedTuple):
    """The addresses at which one physical allocation is mapped."""

    start: int
    size: int

    @property
    def end(self) -> int:
        """The address just past the allocation."""
        return self.start + self.size


@dataclass(frozen=True)
class VirtualBuffer:
    """Physical allocations on one GPU, which a worker maps end to end as one buffer.

    They are in the order of their addresses, so a tensor that spans several is contiguous in the
    worker too. This object only describes them, and does not keep them allocated.
    """

    ordinal: int
    mappings: tuple[Mapping, ...]

    @property
    def gpu_uuid(self) -> bytes:
        """The UUID of the GPU."""
        return cuda.uuid_of(self.ordinal)

    def offset_of(self, address: int) -> int:
        """Return where an address of this process lies in the worker's buffer."""
        return sum(min(size, address - start) for start, size in self.mappings if start < address)

    @contextmanager
    def exported(self) -> Iterator[list[int]]:
        """Yield a descriptor of each allocation, and close them all afterwards."""
        with ExitStack() as descriptors:
            yield [descriptors.enter_context(self._exported(each)) for each in self.mappings]

    @contextmanager
    def _exported(self, mapping: Mapping) -> Iterator[int]:
        with cuda.using(self.ordinal), _exportable_handle(self.ordinal, mapping.start) as handle:
            if _mapping_at(mapping.start) != mapping:
                raise InvalidLayout(
                    "the GPU's memory was remapped while it was attached: close the attachment"
                    " before unmapping the memory, and attach it again afterwards"
                )
            try:
                descriptor = cuda.call("cuMemExportToShareableHandle", handle, descriptor_type(), 0)
            except IoError as error:
                raise InvalidLayout(
                    f"the GPU's memory cannot be exported: {error}; it needs {len(self.mappings)}"
                    " descriptors, so check this process's limit on open files (ulimit -n)"
                ) from None
        _exported_descriptors.add(descriptor)
        try:
            os.set_inheritable(descriptor, False)
            yield descriptor
        finally:
            if descriptor in _exported_descriptors:  # In a forked child it is closed already.
                _exported_descriptors.remove(descriptor)
                os.close(descriptor)


def find_allocations(ordinal: int, spans: Iterable[tuple[int, int]]) -> VirtualBuffer:
    """Return the allocations behind these (start, end) addresses, if all can be exported."""
    by_handle: dict[int, Mapping] = {}
    covered_until = 0
    with cuda.using(ordinal):
        for start, end in sorted(spans):
            while (address := max(start, covered_until)) < end:
                with _exportable_handle(ordinal, address) as handle:
                    if int(handle) in by_handle:
                        raise InvalidLayout(
                            "one GPU allocation is mapped at two addresses, so blocks might"
                            " overlap: attach only the tensors of one of the mappings"
                        )
                    by_handle[int(handle)] = mapping = _mapping_at(address)
                limits.BUFFERS_PER_POOL.check(len(by_handle))
                covered_until = mapping.end
    return VirtualBuffer(ordinal, tuple(by_handle.values()))


def descriptor_type() -> Any:
    """Return the driver's name for handles that are shared as file descriptors."""
    return cuda.driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def reserve_addresses(size: int, undo: ExitStack) -> int:
    """Reserve `size` bytes of addresses until `undo` is closed, and return the first."""
    address = int(cuda.call("cuMemAddressReserve", size, 0, 0, 0))
    undo.callback(cuda.call, "cuMemAddressFree", address, size)
    return address


def map_allocation(ordinal: int, handle: Any, at: Mapping, undo: ExitStack) -> None:
    """Map an allocation at reserved addresses for a GPU to read and write, until `undo` closes."""
    driver = cuda.driver()
    cuda.call("cuMemMap", at.start, at.size, 0, handle, 0)
    undo.callback(cuda.call, "cuMemUnmap", at.start, at.size)
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    cuda.call("cuMemSetAccess", at.start, at.size, [access], 1)


def _mapping_at(address: int) -> Mapping:
    # The driver answers with the one mapping, and not with the whole reserved range.
    return Mapping(*map(int, cuda.call("cuMemGetAddressRange", address)))


@contextmanager
def _exportable_handle(ordinal: int, address: int) -> Iterator[Any]:
    """Yield the handle of the allocation at an address. Raise InvalidLayout if it is unsuitable."""
    try:
        handle = cuda.call("cuMemRetainAllocationHandle", address)
    except IoError:
        raise _not_shareable("it is managed, pooled or not all mapped") from None
    try:
        properties = cuda.call("cuMemGetAllocationPropertiesFromHandle", handle)
        on_a_gpu = cuda.driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if (properties.location.type, properties.location.id) != (on_a_gpu, ordinal):
            raise InvalidLayout("a pool's tensors must lie on one device; attach a pool for each")
        if not int(properties.requestedHandleTypes) & int(descriptor_type()):
            raise _not_shareable("it was not created for that")
        yield handle
    finally:
        cuda.call("cuMemRelease", handle)


def _not_shareable(reason: str) -> InvalidLayout:
    return InvalidLayout(
        "the memory has no CUDA IPC handle, and cannot be exported as a file descriptor because"
        f" {reason}: allocate it with cudaMalloc, so without PyTorch's expandable_segments and"
        " cudaMallocAsync, or with cuMemCreate and CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR in"
        " requestedHandleTypes"
    )
