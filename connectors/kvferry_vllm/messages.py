"""What the scheduler's connector and the ranks' connectors tell each other, through vLLM."""

from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Greeting(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From rank 0, once."""

    identity: str
    pool: str
    private: tuple[str, str] | None = field(repr=False)  # the address and token of its own leader

    def pool_in(self, era: int) -> str:
        """Each era has its own name, so that no request from before a fence can hit the memory."""
        return f"{self.pool}.{era}"


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """With each step."""

    era: int
    step: int = 0  # to be reported once it has been computed, unless zero
    loaded: dict[str, bool] = field(default_factory=dict)  # by request: whether its KV arrived


@dataclass
class News(KVConnectorWorkerMetadata):  # type: ignore[misc]
    step: int = 0
    eras: dict[int, int] = field(default_factory=dict)  # by rank: no worker touches an earlier pool

    def aggregate(self, other: Self) -> Self:
        self.eras |= other.eras
        return self
