"""The pieces in which the bytes of a read or a write travel, each with its checksum."""

from xxhash import xxh3_64_intdigest

from kvferry.errors import ChecksumMismatch
from kvferry.v1.types_pb2 import Chunk

# Small enough that handling one never holds up an event loop.
CHUNK_BYTES = 256 << 10


def encode_chunk(rank: int, data: bytes) -> Chunk:
    return Chunk(rank=rank, data=data, checksum=xxh3_64_intdigest(data))


def decode_chunk(chunk: Chunk) -> bytes:
    data = chunk.data
    if xxh3_64_intdigest(data) != chunk.checksum:
        raise ChecksumMismatch(f"bytes of rank {chunk.rank} were damaged on their way")
    return data
