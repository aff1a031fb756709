"""The messages that vLLM carries between the scheduler-side and the worker-side connectors."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry_engine.attachment import PoolNames
from kvferry_engine.settings import PrivateLeader


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What rank 0 decides at start-up, and sends to the other ranks and to the scheduler."""

    # The digest that goes into all of this engine's keys.
    identity: str
    pool_names: PoolNames
    # None if the engine joins the cluster that its settings name.
    private_leader: PrivateLeader | None
    # The attachment generation in which the rank has last woken up from a sleep.
    attachment_generation: int = 0


@dataclass
class ConnectorMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler sends to every rank with each step."""

    # The attachment generation that each rank must fence its worker to reach.
    attachment_generation: int
    # A number that the ranks send back once they have computed the step, or 0 if no store waits.
    step: int = 0
    # Whether each load that has ended since the last step succeeded, by request id.
    ended_loads: dict[str, bool] = field(default_factory=dict)


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What the ranks send back to the scheduler after a step."""

    # How many ranks have computed each `step` of the connector metadata.
    ranks_by_step: Counter[int] = field(default_factory=Counter)
    # The attachment generation of each rank that has reached a new one since it last reported.
    generation_by_rank: dict[int, int] = field(default_factory=dict)

    def aggregate(self, other: Self) -> Self:
        """Merge another rank's metadata into this one."""
        self.ranks_by_step += other.ranks_by_step
        self.generation_by_rank |= other.generation_by_rank
        return self
