"""Builds vLLM's configs without starting an engine. It is run by vLLM's own Python.

Standard input has a JSON object of cases by name. Standard output gets each case's identity, and
how vLLM's settings differ from those that the connector has classified.
"""

import contextlib
import dataclasses
import json
import os
import sys
import typing
from pathlib import Path
from unittest import mock

import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.utils import _apply_dp_identity_suffix
from xxhash import xxh3_128_hexdigest

from kvferry_vllm import known_variables
from kvferry_vllm.identity import compute_identity
from kvferry_vllm.known_fields import SECTIONS
from kvferry_vllm.prompts import adapter_of
from kvferry_vllm.settings import Settings


def released_identity(config):
    """Return the identity that kvferry 0.1.0 gave a model with one weight file and plain RoPE.

    Never change this, since stored keys depend on it.
    """
    weights = Path(config.model_config.model, "model.safetensors").read_bytes()
    facts = config.model_config.hf_config.to_dict()
    del facts["_name_or_path"], facts["transformers_version"]
    parts = (
        xxh3_128_hexdigest(xxh3_128_hexdigest(weights).encode()),
        json.dumps(facts, sort_keys=True, default=str),
        False,
        config.model_config.quantization,
        config.model_config.dtype,
        vllm.__version__,
    )
    return xxh3_128_hexdigest(repr(parts).encode())


def identify(parser, flags, environment=(), later=None, touch=None, replica=0, model_id=None):
    """Return the current and the released identity of an engine with these flags.

    `later` adds a setting as a later vLLM might, and `touch` is a file that changes after start-up.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        config = AsyncEngineArgs.from_cli_args(parser.parse_args(flags)).create_engine_config()
        if later == "variable":
            variables = {"VLLM_LATER": lambda: os.getenv("VLLM_LATER")}
            stack.enter_context(mock.patch.dict(envs.environment_variables, variables))
        elif later:
            section = config.cache_config
            field = "later", object, dataclasses.field(default=0)
            section.__class__ = dataclasses.make_dataclass("Later", [field], bases=(type(section),))
            section.later = {"default": 0, "changed": 1, "opaque": object()}[later]
        if replica:
            config.parallel_config.data_parallel_index = replica
            _apply_dp_identity_suffix(config, replica)
        # A file's times come from a coarse clock, which may lag behind the engine's.
        while touch and Path(touch).stat().st_ctime_ns < int(config.instance_id):
            Path(touch).touch()
        identity = compute_identity(config, Settings(model_id=model_id))
        return {"identity": identity, "released": released_identity(config)}


def classes_in(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def fields_under(cls, path=""):
    """Yield the dotted name of every field that SECTIONS must classify."""
    for field in dataclasses.fields(cls):
        name = f"{path}.{field.name}".lstrip(".")
        if name in SECTIONS:
            [nested] = classes_in(field.type)
            yield from fields_under(nested, name)
        else:
            yield name


def survey():
    """Return the settings that vLLM declares, beside those that the connector has classified."""
    fields = [
        f"{path}.{name}".lstrip(".")
        for path, section in SECTIONS.items()
        for name in (*section.hashed, *section.hashed_elsewhere, *section.ignored)
    ]
    variables = [
        *known_variables.HASHED,
        *known_variables.HASHED_ELSEWHERE,
        *known_variables.IGNORED,
    ]
    with mock.patch.dict(os.environ, clear=True):
        declared = known_variables.HASHED.keys() & envs.environment_variables.keys()
        defaults = {name: getattr(envs, name) for name in declared}
    return {
        "declared": sorted([*fields_under(VllmConfig), *envs.environment_variables]),
        "classified": sorted(fields + variables),
        "defaults": defaults,
        "listed defaults": {name: known_variables.HASHED[name] for name in declared},
    }


def adapter_options():
    """Return the options that go into the keys of a plain adapter and of one with 3D weights."""
    loras = (LoRARequest("x", 1, "path", is_3d_lora_weight=is_3d) for is_3d in (False, True))
    return [adapter_of(mock.Mock(lora_request=lora)).options for lora in loras]


if __name__ == "__main__":
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    cases = {name: identify(parser, **case) for name, case in json.load(sys.stdin).items()}
    with answer:
        json.dump({"cases": cases, "survey": survey(), "adapters": adapter_options()}, answer)
