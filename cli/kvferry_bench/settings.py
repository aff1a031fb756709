"""What `kvferry bench` can be told."""

import tempfile
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from kvferry.daemon.settings import StartupError
from kvferry_bench.footprint import LONG_ENOUGH_S
from kvferry_cli.calling import OutputSettings

Part = Literal["copying", "control", "disk", "peers", "recovery", "cache", "growth"]


class BenchSettings(OutputSettings):
    only: Part | None = Field(None, description=f"Run one part: {', '.join(get_args(Part))}.")
    gpu: int | None = Field(None, ge=0, description="Instead: measure copies to and from this GPU.")
    vllm: str | None = Field(None, description="Instead: measure vLLM serving this model.")
    quick: bool = Field(False, description="Tiny sizes, to see that it runs. Not for figures.")
    disk_dir: Path | None = Field(
        None, description="A folder on the disk to measure; by default the temporary one."
    )
    chaos: bool = Field(
        False, description="Instead: kill and freeze daemons under load, and check every byte."
    )
    faults: int = Field(200, ge=1, description="With --chaos: how many kills and freezes.")
    soak: float | None = Field(
        None,
        gt=0,
        description=f"Instead: chaos for so many seconds; memory is judged from {LONG_ENOUGH_S}.",
    )
    seed: int | None = Field(
        None, description="With --chaos or --soak: picks the faults and the load."
    )

    def scratch_folder(self) -> "tempfile.TemporaryDirectory[str]":
        try:
            return tempfile.TemporaryDirectory(prefix="kvferry-bench-", dir=self.disk_dir)
        except OSError as error:
            raise StartupError(f"cannot write in {self.disk_dir}: {error.strerror}") from None
