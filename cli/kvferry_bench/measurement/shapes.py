"""The three block shapes that the benchmarks use. Figures refer to them as A, B and C."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """How one rank's block is scattered in device memory: into `segments` equal pieces.

    An engine typically has one segment for the keys and one for the values of each layer.
    """

    name: str
    segments: int
    segment_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.segments * self.segment_bytes

    def worker_settings(self, **blocks_by_pool: int) -> dict[str, int]:
        """Return the settings of a worker with this shape, given each pool's size in blocks."""
        sizes = {f"{pool}_size": count * self.block_bytes for pool, count in blocks_by_pool.items()}
        return {"block_bytes": self.block_bytes, "segments": self.segments, **sizes}


SHAPE_A = Shape("A", 64, 32 << 10)  # Llama-3-8B on one rank
SHAPE_B = Shape("B", 160, 4 << 10)  # Llama-3-70B on one of eight ranks
SHAPE_C = Shape("C", 48, 512)  # a tiny model
