"""What an operator can tell a worker."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from kvferry.daemon.access import DialSettings, refuse_exposure
from kvferry.daemon.network import MACHINE_ID_HEADER, machine_id
from kvferry.daemon.settings import (
    Address,
    AnyCase,
    DaemonSettings,
    DomainName,
    GroupName,
    Settings,
    Size,
)
from kvferry.protocol.channels import DEFAULT_LEADER, Endpoint
from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_worker.copy.copier import PATHS
from kvferry_worker.model.shape import BlockShape, parse_dtype, read_model


def _dtype(name: str) -> str:
    return "auto" if name.lower() == "auto" else parse_dtype(name)


def _copy_path(name: str) -> str:
    if name not in PATHS:
        raise ValueError(f"this installation has {', '.join(PATHS)}")
    return name


def _mode(mode: str) -> str:
    if not (mode and set(mode) <= set("01234567") and int(mode, 8) <= 0o777):
        raise ValueError("expected permissions in octal, such as 600 or 660")
    return mode


class ModelSettings(Settings):
    model: Path | None = Field(None, description="A Hugging Face config.json, or its folder.")
    ranks: int = Field(1, ge=1, le=limits.RANKS.maximum, description="Workers in the group.")
    block_tokens: int = Field(16, ge=1, le=1 << 20, description="Tokens in a block.")
    dtype: Annotated[str, AfterValidator(_dtype)] = Field(
        "auto", description="The cache's type of value; auto takes the model's."
    )

    def read_model(self) -> BlockShape | None:
        if self.model is None:
            return None
        return read_model(self.model, self.ranks, self.block_tokens, self.dtype)


class GroupSettings(DaemonSettings, DialSettings, ModelSettings):
    """What all the workers of a group may have in common."""

    group: GroupName = Field(DEFAULT_GROUP, description="The group to join.")
    block_bytes: Size | None = Field(None, description="A block's size, instead of --model.")
    segments: int = Field(
        1,
        ge=1,
        le=limits.SEGMENTS_PER_BLOCK.maximum,
        description="With --block-bytes: the equal pieces that a device block lies in.",
    )
    model_id: str = Field(
        "",
        max_length=limits.FORMAT_FIELD_BYTES.maximum,
        description="Names the weights, since fine-tunes share a config.",
    )
    sharing_domain: DomainName | None = Field(
        None, description="Let blocks cross only to and from groups that have this name here too."
    )
    device_size: Size = Field(0, description="Each worker's own device pool, such as 8GiB.")
    gpu: int | None = Field(
        None, ge=0, description="Put that in this GPU's memory; with up, later ranks take the next."
    )
    no_gpu_kernel: bool = Field(False, description="Use a GPU's copy engines for small pieces too.")
    host_size: Size = Field(0, description="Each worker's host pool, such as 64GiB.")
    disk_size: Size = Field(0, description="Each worker's disk pool, files and all, such as 1TB.")
    disk_dir: Path | None = Field(None, description="Its folder, which workers may share.")
    disk_reset: bool = Field(False, description="Erase this worker's disk pool at start.")
    copy_threads: int = Field(
        min(len(os.sched_getaffinity(0)), 4), ge=1, le=256, description="Threads that copy."
    )
    copy_path: Annotated[str, AfterValidator(_copy_path)] = Field(
        PATHS[0], description=f"The code that copies: {', '.join(PATHS)}."
    )
    socket_dir: Path | None = Field(
        None, description="The folder for the attach socket; by default a private one."
    )
    socket_mode: Annotated[str, AfterValidator(_mode)] = Field(
        "600", description="The attach socket's permissions, in octal."
    )
    peer_listen: Address | None = Field(
        None, description="Open a data port here, from which other groups can pull blocks."
    )
    peer_advertise: Address | None = Field(
        None, description="Where they reach it, if it is behind an address translation."
    )
    peer_transport: Annotated[Literal["tcp", "nixl"], AnyCase] = Field(
        "tcp", description="tcp, or nixl: that is used with the peers that have it too."
    )

    @property
    def ordinary_bytes(self) -> int:
        return self.host_size + (self.device_size if self.gpu is None else 0)

    def check_worker_access(self, **addresses: str) -> None:
        if self.peer_listen:
            addresses["peer_listen"] = self.peer_listen
        refuse_exposure(bool(self.read_token() or self.tls_cert or self.insecure), **addresses)

    @model_validator(mode="after")
    def _disk_has_size_and_place(self) -> Self:
        if bool(self.disk_size) != bool(self.disk_dir) or (self.disk_reset and not self.disk_dir):
            raise ValueError("a disk pool needs both --disk-size and --disk-dir")
        return self

    @model_validator(mode="after")
    def _advertises_only_a_port_that_it_has(self) -> Self:
        if self.peer_advertise and not self.peer_listen:
            raise ValueError("--peer-advertise goes with --peer-listen")
        return self

    @model_validator(mode="after")
    def _one_way_to_size_blocks(self) -> Self:
        if self.model and self.block_bytes is not None:
            raise ValueError("give --model or --block-bytes, not both")
        if self.block_bytes == 0:
            raise ValueError("--block-bytes must be above zero")
        if self.segments > 1 and not self.block_bytes:
            raise ValueError("--segments goes with --block-bytes")
        if (self.block_bytes or 0) % self.segments:
            raise ValueError(f"--block-bytes does not split into {self.segments} equal --segments")
        return self


class _WorkerEndpoint(Endpoint):
    """Tells the leader which machine the worker is on, in a header of every call."""

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*super().metadata, (MACHINE_ID_HEADER, machine_id()))


class WorkerSettings(GroupSettings):
    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")
    rank: int = Field(0, ge=0, description="This worker's place in the group, from 0.")
    metrics: Address = Field("127.0.0.1:0", description="Where metrics and probes are served.")
    metrics_advertise: Address | None = Field(
        None, description="Where Prometheus finds that, if it is behind an address translation."
    )

    @field_validator("metrics_advertise")
    @classmethod
    def _port_zero_is_that_of_metrics(cls, address: str | None, info: ValidationInfo) -> str | None:
        if address is None or "metrics" not in info.data or HostPort.parse(address).port:
            return address
        if not (port := HostPort.parse(info.data["metrics"]).port):
            raise ValueError("give the port that Prometheus is to use, here or in --metrics")
        return str(HostPort.parse(address)._replace(port=port))

    def endpoint(self, address: str) -> Endpoint:
        return _WorkerEndpoint(**vars(super().endpoint(address)))

    @model_validator(mode="after")
    def _rank_in_group(self) -> Self:
        if self.rank >= self.ranks:
            raise ValueError(f"--rank {self.rank} needs --ranks of {self.rank + 1} or more")
        return self
