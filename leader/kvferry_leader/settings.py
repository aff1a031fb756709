"""What an operator can tell the leader."""

from pathlib import Path

from pydantic import Field

from kvferry.daemon.access import AccessSettings
from kvferry.daemon.settings import Address, DaemonSettings
from kvferry.protocol.channels import DEFAULT_LEADER
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S


class LeaderSettings(DaemonSettings, AccessSettings):
    listen: Address = Field(DEFAULT_LEADER, description="Where clients and workers call.")
    metrics: Address = Field("127.0.0.1:7421", description="Where metrics and probes are served.")
    silence_limit: float = Field(
        DEFAULT_HEARTBEAT_TIMEOUT_S,
        ge=0.5,
        le=600,
        description="Seconds of silence after which a worker or the leader counts as lost.",
    )
    tls_client_ca: Path | None = Field(
        None, description="Let in only callers with a certificate from this authority."
    )
