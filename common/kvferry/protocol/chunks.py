"""The checksummed chunks in which a read or a write carries its bytes over gRPC."""

from xxhash import xxh3_64_intdigest

from kvferry.errors import ChecksumMismatch
from kvferry.v1.types_pb2 import Chunk

# A chunk is small enough that handling one never stalls an event loop.
SEND_CHUNK_BYTES = 256 << 10


def encode_chunk(rank: int, data: bytes) -> Chunk:
    """Return a message with some of one rank's bytes and their checksum."""
    return Chunk(rank=rank, data=data, checksum=xxh3_64_intdigest(data))


def decode_chunk(chunk: Chunk) -> bytes:
    """Return a chunk's bytes. Raise ChecksumMismatch if they do not match its checksum."""
    data = chunk.data
    if xxh3_64_intdigest(data) != chunk.checksum:
        raise ChecksumMismatch(
            f"a chunk of rank {chunk.rank} was damaged in transit: it does not match its checksum"
        )
    return data
