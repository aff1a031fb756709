"""The settings that every connector takes, and the client that they describe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from kvferry import Client, InvalidRequest
from kvferry.daemon.credentials import Credentials
from kvferry.daemon.free_memory import free_memory
from kvferry.daemon.settings import Address
from kvferry_engine.worker_settings import check_worker_settings, describe_problems

# These settings of a private worker may also be given outside `worker`.
_POOL_SETTINGS = {"host_size", "disk_size", "disk_dir"}


@dataclass(frozen=True)
class PrivateLeader:
    """How to reach the leader that an engine has started for itself."""

    address: str
    token: str = field(repr=False)
    # This is measured once, before any worker has allocated, so that all ranks get equal pools.
    free_memory_bytes: int = field(default_factory=lambda: free_memory()[0])


class EngineSettings(Credentials):
    """Says which cluster an engine joins, or how its private workers are set up.

    The token and TLS settings come from `Credentials`. A connector adds its own in a subclass.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())

    # What the engine calls the place where users write these settings. Errors name it.
    source: ClassVar[str] = "kvferry's settings"

    # The leader's address. Without it, the engine starts a private leader and private workers.
    leader: str | None = None
    # The group whose workers are on this engine's machines.
    group: str = "default"
    # A name for the weights, which saves reading their files at start-up. It goes into the engine's
    # identity. It is not the workers' --model-id.
    model_id: str | None = Field(None, min_length=1)
    # Whether the leader gets each stored block's token ids, which it needs to publish KV events.
    send_tokens: bool = False
    # The pools of each private worker, as `kvferry worker` takes them. Without `host_size`, the
    # size is chosen from the engine's own cache and the free memory.
    host_size: str | None = None
    disk_size: str | None = None
    disk_dir: Path | None = None
    # Where the private leader serves its metrics. By default, a free port on loopback.
    metrics: Address | None = None
    # Any settings of `kvferry worker` for the private workers, spelled with underscores.
    worker: dict[str, Any] = Field({})

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """Validate the user's settings. Raise InvalidRequest, naming every one that is wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            message = f"{cls.source}: {describe_problems(invalid)}"
            if any(error["type"] == "extra_forbidden" for error in invalid.errors()):
                message += f". It takes {', '.join(cls.model_fields)}"
            raise InvalidRequest(message) from None

    @model_validator(mode="after")
    def _check_private_workers(self) -> Self:
        given = {*_POOL_SETTINGS, "worker", "metrics"} & self.model_fields_set
        if self.leader and given:
            raise ValueError(
                f"an engine with a leader starts no workers, so give {', '.join(sorted(given))} to"
                " that leader's workers"
            )
        if self.send_tokens and not self.leader:
            raise ValueError("send_tokens needs a leader, since a private one publishes no events")
        if twice := given & _POOL_SETTINGS & set(self.worker):
            raise ValueError(f"give {', '.join(sorted(twice))} inside or outside worker, not both")
        if given:
            check_worker_settings(self.for_private_workers())
        return self

    def for_private_workers(self) -> dict[str, Any]:
        """Return the settings of `kvferry worker` that the user has given."""
        given = self.model_dump(include=_POOL_SETTINGS) | self.worker
        return {name: value for name, value in given.items() if value is not None}

    def connect(self, private_leader: PrivateLeader | None) -> Client:
        """Return a client of the private leader if there is one, or else of `leader`."""
        if private_leader:
            return Client(private_leader.address, token=private_leader.token)
        assert self.leader is not None
        return Client(self.leader, token=self.client_token(), tls=self.client_tls())
