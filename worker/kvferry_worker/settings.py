"""The worker's settings, in three classes so that other commands can reuse the first two."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from kvferry.daemon.access import ConnectionSettings, check_listen_addresses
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
from kvferry.protocol.upgrades import FROM_ENGINES_HEADER
from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_worker.copy.copier import PATHS
from kvferry_worker.model.dtypes import parse_dtype
from kvferry_worker.model.shape import DEFAULT_BLOCK_TOKENS, BlockShape, read_model

_OBJECT_STORE_URL = re.compile(r"s3://[\w.-]+(/[\w.=-]+)*", re.ASCII)


def _validate_dtype(name: str) -> str:
    return "auto" if name.lower() == "auto" else parse_dtype(name)


def _validate_copy_path(name: str) -> str:
    if name not in PATHS:
        raise ValueError(f"the copy paths available here are {', '.join(PATHS)}")
    return name


def _validate_object_store(url: str) -> str:
    url = url.strip().rstrip("/")
    if not _OBJECT_STORE_URL.fullmatch(url) or {".", ".."} & set(url.split("/")):
        raise ValueError(
            "expected s3://BUCKET or s3://BUCKET/PREFIX, with letters, digits and -_.= in the"
            " names. The endpoint and the keys come from the AWS_* variables"
        )
    return url


def _validate_mode(mode: str) -> str:
    if not (mode and set(mode) <= set("01234567") and int(mode, 8) <= 0o777):
        raise ValueError("expected permissions in octal, such as 600 or 660")
    return mode


class ModelSettings(Settings):
    """The settings from which the size of a block is computed."""

    model: Path | None = Field(None, description="A Hugging Face config.json, or its folder.")
    ranks: int = Field(
        1, ge=1, le=limits.RANKS.maximum, description="The number of workers in the group."
    )
    block_tokens: int = Field(
        DEFAULT_BLOCK_TOKENS,
        ge=1,
        le=1 << 20,
        description="With --model: the number of tokens in a block. Some models default to more.",
    )
    dtype: Annotated[str, AfterValidator(_validate_dtype)] = Field(
        "auto", description="With --model: the KV cache's data type; auto uses the model's."
    )

    @property
    def given_block_tokens(self) -> int | None:
        """The value of --block-tokens, or None if it was left to the model's default."""
        return self.block_tokens if "block_tokens" in self.model_fields_set else None

    def read_model(self) -> BlockShape | None:
        """Return the block shape that --model implies, or None if it was not given."""
        if self.model is None:
            return None
        return read_model(self.model, self.ranks, self.given_block_tokens, self.dtype)


class GroupSettings(DaemonSettings, ConnectionSettings, ModelSettings):
    """The settings that all workers of a group can share, and that `kvferry up` passes on."""

    group: GroupName = Field(DEFAULT_GROUP, description="The group to join: one per model replica.")
    block_bytes: Size | None = Field(
        None, description="The size of one rank's share of a block; use instead of --model."
    )
    segments: int = Field(
        1,
        ge=1,
        le=limits.SEGMENTS_PER_BLOCK.maximum,
        description="With --block-bytes: the number of equal pieces in a device block.",
    )
    model_id: str = Field(
        "",
        max_length=limits.FORMAT_FIELD_BYTES.maximum,
        description="A name for the weights, to tell apart fine-tunes that share a config.",
    )
    sharing_domain: DomainName | None = Field(
        None, description="Exchange blocks only with groups that have the same sharing domain."
    )
    device_size: Size = Field(
        0, description="The size of the device pool that each worker allocates, such as 8GiB."
    )
    gpu: int | None = Field(
        None,
        ge=0,
        description="Allocate the device pool on this GPU, and run on its NUMA node. With `up`,"
        " rank N uses this GPU plus N.",
    )
    no_gpu_kernel: bool = Field(
        False,
        description="Copy even small pieces with the GPU's copy engines, never with a CUDA kernel.",
    )
    gpu_kernel_for_stores: bool = Field(
        False,
        description="Use the CUDA kernel for small pieces from the GPU too, not only to the GPU.",
    )
    host_size: Size = Field(0, description="The size of each worker's host pool, such as 64GiB.")
    disk_size: Size = Field(
        0, description="The size of each worker's disk pool, including its index, such as 1TB."
    )
    disk_dir: Path | None = Field(
        None, description="The folder for disk pools. Workers may share one."
    )
    disk_reset: bool = Field(False, description="Erase this worker's disk pool at start-up.")
    object_store: Annotated[str, AfterValidator(_validate_object_store)] | None = Field(
        None,
        max_length=256,
        description="An object store behind host memory and disk, as s3://BUCKET/PREFIX.",
    )
    object_store_size: Size = Field(
        "1TiB",
        gt=0,
        validate_default=True,
        description="Delete the oldest objects when the object store holds more than this.",
    )
    object_store_timeout: float = Field(
        10,
        gt=0,
        le=limits.TIMEOUT_S.maximum,
        description="Seconds after which a load from the object store fails.",
    )
    object_store_connections: int = Field(
        8,
        ge=1,
        le=1024,
        description="The number of requests that each worker has under way for loads from the"
        " object store. A distant store needs more.",
    )
    object_store_cloud_credentials: bool = Field(
        False,
        description="If the environment has no keys for the object store, ask the cloud's metadata"
        " or token service for them.",
    )
    stripe_width: int | None = Field(
        None,
        ge=1,
        le=limits.RANKS.maximum,
        description="How many consecutive ranks may keep one copy of replicated KV between them in"
        " host memory and on disk. By default all on one machine do, but none with --model.",
    )
    copy_threads: int = Field(
        min(len(os.sched_getaffinity(0)), 4),
        ge=1,
        le=256,
        description="The number of threads that copy blocks.",
    )
    copy_path: Annotated[str, AfterValidator(_validate_copy_path)] = Field(
        PATHS[0], description=f"The implementation of copies in host memory: {', '.join(PATHS)}."
    )
    socket_dir: Path | None = Field(
        None,
        description="The folder for the socket that engines attach to; by default a private one.",
    )
    socket_mode: Annotated[str, AfterValidator(_validate_mode)] = Field(
        "600", description="The attach socket's permissions, in octal."
    )
    peer_listen: Address | None = Field(
        None, description="The address of a data port, from which other groups can pull blocks."
    )
    peer_advertise: Address | None = Field(
        None,
        description="The address at which other groups reach the data port, if it is behind NAT.",
    )
    peer_transport: Annotated[Literal["tcp", "nixl"], AnyCase] = Field(
        "tcp", description="tcp or nixl. NIXL is used only with peers that also enable it."
    )

    @property
    def main_memory_bytes(self) -> int:
        """The host memory that one worker's pools need. With no GPU, that includes `device`."""
        return self.host_size + (self.device_size if self.gpu is None else 0)

    def check_worker_access(self, **addresses: str) -> None:
        """Raise StartupError if the data port or any of `addresses` would be unprotected."""
        if self.peer_listen:
            addresses["peer_listen"] = self.peer_listen
        allow_remote = bool(self.read_token() or self.tls_cert or self.insecure)
        check_listen_addresses(allow_remote, **addresses)

    @model_validator(mode="after")
    def _check_disk_settings(self) -> Self:
        if bool(self.disk_size) != bool(self.disk_dir) or (self.disk_reset and not self.disk_dir):
            raise ValueError("a disk pool needs both --disk-size and --disk-dir")
        return self

    @model_validator(mode="after")
    def _check_peer_settings(self) -> Self:
        if self.peer_advertise and not self.peer_listen:
            raise ValueError("--peer-advertise goes with --peer-listen: give both, or neither")
        return self

    @model_validator(mode="after")
    def _check_block_size_settings(self) -> Self:
        if self.model and self.block_bytes is not None:
            raise ValueError("give --model or --block-bytes, not both")
        if self.block_bytes == 0:
            raise ValueError("--block-bytes must be above zero")
        if self.segments > 1 and not self.block_bytes:
            raise ValueError("--segments needs --block-bytes")
        if (self.block_bytes or 0) % self.segments:
            raise ValueError(
                f"--block-bytes {self.block_bytes} does not split into"
                f" {self.segments} equal --segments"
            )
        return self


@dataclass(frozen=True)
class _WorkerEndpoint(Endpoint):
    """An endpoint that adds the worker's own headers to every call. See worker.proto."""

    from_engines: str = "none"

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        own = (MACHINE_ID_HEADER, machine_id()), (FROM_ENGINES_HEADER, self.from_engines)
        return (*super().metadata, *own)


class WorkerSettings(GroupSettings):
    """The settings of `kvferry worker`."""

    leader: Address = Field(DEFAULT_LEADER, description="The leader's address.")
    rank: int = Field(0, ge=0, description="This worker's rank in the group, from 0.")
    metrics: Address = Field(
        "127.0.0.1:0", description="The address for metrics and health probes."
    )
    metrics_advertise: Address | None = Field(
        None, description="The address at which Prometheus reaches --metrics, if it is behind NAT."
    )

    @field_validator("metrics_advertise")
    @classmethod
    def _fill_in_metrics_port(cls, address: str | None, info: ValidationInfo) -> str | None:
        """Replace port 0 in --metrics-advertise with the port of --metrics."""
        if address is None or "metrics" not in info.data or HostPort.parse(address).port:
            return address
        port = HostPort.parse(info.data["metrics"]).port
        if not port:
            raise ValueError("give the port that Prometheus is to use, here or in --metrics")
        return str(HostPort.parse(address)._replace(port=port))

    def limit_stripe_width(self, replicas: Sequence[int], block_bytes: int) -> tuple[int, ...]:
        """Return those of this rank's replicas with which --stripe-width lets it share blocks."""
        width = self.stripe_width or self.ranks
        ranks = tuple(rank for rank in replicas if rank // width == self.rank // width)
        return ranks if 1 < len(ranks) <= block_bytes else ()

    def endpoint(self, address: str) -> Endpoint:
        fixed = {"model_id": self.model_id, "format": self.model or self.block_bytes}
        from_engines = ",".join(name for name, value in fixed.items() if not value) or "none"
        return _WorkerEndpoint(**vars(super().endpoint(address)), from_engines=from_engines)

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank >= self.ranks:
            raise ValueError(f"--rank {self.rank} needs --ranks of {self.rank + 1} or more")
        return self
