"""The options that every benchmark suite receives."""

from dataclasses import dataclass
from pathlib import Path

# The threads that a worker copies with, in the suites that fix their number. Baselines get as many.
COPY_THREADS = 2


@dataclass(frozen=True)
class BenchConfig:
    """What to measure, and at which size."""

    only: str | None = None  # Run this suite alone, and not all the default ones.
    gpu: int | None = None  # Run the GPU suite on this GPU instead.
    vllm_model: str | None = None  # Run the vLLM suite with this model instead.
    sglang_model: str | None = None  # Run the SGLang suite with this model instead.
    object_store: str | None = None  # Run the object store's suite under this URL instead.
    quick: bool = False  # Use tiny sizes, which show only that the suites run.
    disk_dir: Path | None = None  # The disk suite puts its files in this folder.
