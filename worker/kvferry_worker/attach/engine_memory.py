"""Opens the memory that an engine's AttachRequest describes, as a pool.

If a request is refused, whatever had been opened for it is released before the error is raised.
"""

import os
import stat
import sys
import time
from collections.abc import Iterator
from functools import partial

from google.protobuf.message import DecodeError

from kvferry.daemon.descriptors import is_shortage
from kvferry.errors import InvalidLayout, InvalidRequest
from kvferry.memory.layout import Layout, Segment
from kvferry.types.format import check_format_text
from kvferry.v1.attach_pb2 import AttachRequest
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE
from kvferry.validation import limits
from kvferry.validation.requests import reject_unknown_fields
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.gpu import GpuMemory, import_allocations, open_ipc_handle
from kvferry_worker.memory.mappings import FileMapping
from kvferry_worker.memory.pools import MemoryPool
from kvferry_worker.memory.region import Region, release_buffers

# The engine waits while its memory is converted to huge pages, so a very large pool gets only some.
_MAX_HUGE_PAGE_CONVERSION_S = 5


def decode_request(message: bytes) -> AttachRequest:
    """Parse an engine's request, and check it against the limits."""
    limits.ATTACH_REQUEST_BYTES.check(len(message))
    try:
        request = AttachRequest.FromString(message)
        reject_unknown_fields(request)
    except DecodeError:
        raise InvalidRequest("the message is not an AttachRequest") from None
    limits.SEGMENTS_PER_BLOCK.check(len(request.segments))
    limits.BUFFERS_PER_POOL.check(len(request.cuda_handles))
    limits.LAYER_GROUPS.check(len(request.layer_groups))
    if not check_format_text(request.identity, "an identity") and request.layer_groups:
        raise InvalidRequest("the request has layer_groups, but no identity")
    return request


def open_pool(request: AttachRequest, descriptors: list[int], copier: Copier) -> MemoryPool:
    """Check the request's layout and open its memory. The caller must close the pool."""
    segments = (Segment(s.buffer, s.offset, s.stride, s.length) for s in request.segments)
    layout = Layout(request.blocks, tuple(segments))
    buffers: list[object] = []
    try:
        if request.cuda_allocation_bytes:
            buffers.append(_import_allocations(request, descriptors, layout, copier))
        elif request.cuda_handles:
            buffers.extend(_open_handles(request, layout, copier))
        else:
            buffers.extend(_map_files(descriptors, layout))
        region = copier.region(buffers, layout)
    except BaseException:
        release_buffers(buffers)
        raise
    pool = MemoryPool(request.pool, POOL_KIND_DEVICE, region, request.memory_id)
    pool.spec.attachment_id, pool.spec.identity = request.attachment_id, request.identity
    pool.spec.layer_groups.extend(request.layer_groups)
    return pool


def fault_in(pool: MemoryPool) -> None:
    """Map every page of the pool now, so that no transfer pays for page faults.

    The pool can be closed between two slices of this work, and PoolDetached is then raised.
    """
    slices: list[tuple[FileMapping, int]] = []
    convert_until = time.monotonic() + _MAX_HUGE_PAGE_CONVERSION_S

    def list_slices(region: Region) -> None:
        mappings = [buffer for buffer in region.buffers if isinstance(buffer, FileMapping)]
        slices.extend((mapping, start) for mapping in mappings for start in mapping.slice_starts())

    def fault_in_slice(mapping: FileMapping, start: int, _: Region) -> None:
        if time.monotonic() < convert_until:
            mapping.convert_to_huge_pages(start)
        mapping.fault_in(start)

    pool.with_region(list_slices)
    for mapping, start in slices:
        pool.with_region(partial(fault_in_slice, mapping, start))


def _open_handles(request: AttachRequest, layout: Layout, copier: Copier) -> Iterator[GpuMemory]:
    """Open each CUDA IPC handle, and check the layout against the allocations.

    Each is yielded as soon as it is open, so that the caller can release it if a check fails.
    """
    ordinal = copier.gpus.find(request.gpu_uuid).ordinal
    sizes: dict[int, int] = {}  # The size of each allocation, by address.
    for handle in request.cuda_handles:
        memory = open_ipc_handle(ordinal, handle)
        yield memory
        if memory.address in sizes:
            raise InvalidLayout("two handles are of one allocation, so their blocks might overlap")
        sizes[memory.address] = len(memory)
    layout.check(list(sizes.values()))


def _import_allocations(
    request: AttachRequest, descriptors: list[int], layout: Layout, copier: Copier
) -> GpuMemory:
    """Check the layout against the GPU's physical allocations, and map them as one buffer."""
    sizes = request.cuda_allocation_bytes
    if request.cuda_handles:
        raise InvalidRequest("the request has both cuda_handles and cuda_allocation_bytes")
    if len(sizes) != len(descriptors):
        raise InvalidRequest(
            f"the request has {len(sizes)} cuda_allocation_bytes,"
            f" but {len(descriptors)} descriptors"
        )
    if sum(sizes) > sys.maxsize:
        raise InvalidLayout(f"allocations of {sum(sizes)} bytes do not fit in an address space")
    layout.check([sum(sizes)])
    return import_allocations(copier.gpus.find(request.gpu_uuid).ordinal, descriptors, sizes)


def _map_files(descriptors: list[int], layout: Layout) -> Iterator[FileMapping | bytes]:
    """Check the layout against the files, and map as much of each file as the layout uses."""
    files = [os.fstat(descriptor) for descriptor in descriptors]
    if not all(stat.S_ISREG(file.st_mode) for file in files):
        raise InvalidLayout("a descriptor is not of shared memory or a file")
    if len({(file.st_dev, file.st_ino) for file in files}) < len(files):
        raise InvalidLayout("two descriptors are of one file, so their blocks might overlap")
    layout.check([file.st_size for file in files])
    used_bytes = [0] * len(files)
    for segment in layout.segments:
        used_bytes[segment.buffer] = max(used_bytes[segment.buffer], segment.end(layout.blocks))
    try:
        for descriptor, length in zip(descriptors, used_bytes, strict=True):
            yield FileMapping(descriptor, length) if length else b""
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        raise InvalidLayout(f"the memory cannot be mapped for writing: {error}") from None
