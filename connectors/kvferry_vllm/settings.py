"""The settings in vLLM's `kv_connector_extra_config`. Nothing here imports vLLM."""

from typing import Self

from pydantic import Field

from kvferry_engine.settings import EngineSettings


class Settings(EngineSettings):
    """The settings of every connector, and those that only the vLLM connector has."""

    source = "kv_connector_extra_config"

    # The seconds for which a prefill engine keeps a prompt's blocks on offer.
    handoff_timeout: float = Field(60, gt=0, le=3600)

    def for_replica(self, index: int) -> Self:
        """Return a data-parallel replica's settings, with its index for {replica} in `group`."""
        return self.model_copy(update={"group": self.group.replace("{replica}", str(index))})
