"""The leader's settings."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from kvferry.daemon.access import AccessSettings
from kvferry.daemon.settings import Address, AnyCase, DaemonSettings, GroupName
from kvferry.protocol.channels import DEFAULT_LEADER
from kvferry.validation.limits import DEFAULT_HEARTBEAT_TIMEOUT_S, GROUPS


def _check_group_list(text: str) -> str:
    """Return group names joined by commas, without spaces, or raise pydantic's ValueError."""
    names = [TypeAdapter(GroupName).validate_python(name.strip()) for name in text.split(",")]
    if len(set(names)) < len(names) or len(names) > GROUPS.maximum:
        raise ValueError(f"expected up to {GROUPS.maximum} different names, as in prefill,decode")
    return ",".join(names)


class LeaderSettings(DaemonSettings, AccessSettings):
    """The settings of any leader, including the one that `kvferry up` starts."""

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
    kv_events: Address | None = Field(
        None,
        description="Publish what each group's cache holds, for routers. Each group takes two"
        " ports, from this one up. They disclose prompts, and have no authentication.",
    )
    kv_events_groups: Annotated[str, AfterValidator(_check_group_list)] | None = Field(
        None, description="The groups that take the first ports of --kv-events, joined by commas."
    )
    kv_events_dir: Path | None = Field(
        None,
        description="Where the tokens and ports of --kv-events are kept for the next leader."
        " By default, a private folder in memory.",
    )


class LeaderCommandSettings(LeaderSettings):
    """The settings of `kvferry leader`, which may also take part in an election."""

    election: Annotated[Literal["kubernetes"], AnyCase] | None = Field(
        None,
        description="With `kubernetes`, compete with other leaders for a Lease, and serve only"
        " while holding it.",
    )
    election_lease: str = Field(
        "kvferry",
        pattern=r"^([a-z0-9-]{1,63}/)?[a-z0-9][a-z0-9.-]{0,252}$",
        description="With --election: the Lease, as NAME or NAMESPACE/NAME.",
    )
    election_timeout: int = Field(
        7,
        ge=2,
        le=600,
        description="With --election: seconds without a renewal before a standby takes over.",
    )
