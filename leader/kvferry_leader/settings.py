"""The leader's settings."""

from pathlib import Path

from pydantic import Field

from kvferry.daemon.access import AccessSettings
from kvferry.daemon.settings import Address, DaemonSettings
from kvferry.protocol.channels import DEFAULT_LEADER
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S


class LeaderSettings(DaemonSettings, AccessSettings):
    """The settings of `kvferry leader`."""

    listen: Address = Field(
        DEFAULT_LEADER, description="The address that clients and workers connect to."
    )
    metrics: Address = Field(
        "127.0.0.1:7421", description="The address for metrics and health probes."
    )
    # This is the heartbeat timeout. The flag's name is released, so it stays.
    silence_limit: float = Field(
        DEFAULT_HEARTBEAT_TIMEOUT_S,
        ge=0.5,
        le=600,
        description="The heartbeat timeout: seconds of silence before a process counts as lost.",
    )
    tls_client_ca: Path | None = Field(
        None, description="Require client certificates signed by this authority, as PEM."
    )
