"""What users' programs can depend on, as facts of one line each. A release may only add facts."""

import ast
import inspect
import json
import re
import socket
import textwrap
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import kvferry
import kvferry_sglang
import kvferry_vllm
from kvferry.daemon.settings import PREFIX, SECRETS, flag
from kvferry.protocol.frames import send_frame
from kvferry.v1.peer_pb2 import Pull
from kvferry_cli.commands import COMMANDS, find_command
from kvferry_cli.sources import settings_of
from kvferry_leader.core.cache import block_metadata
from kvferry_sglang.settings import Settings as SglangSettings
from kvferry_vllm.handoff import Handoff
from kvferry_vllm.settings import Settings
from kvferry_worker.backends.disk.header import Header
from kvferry_worker.backends.peer.framing import encode_frame
from kvferry_worker.model.shape import BlockShape
from tests import support

RELEASED = Path(__file__).with_name("surface.txt")
_BY_MACHINE = {"copy_path", "copy_threads"}
_PROTOCOLS = ["__await__", "__aenter__", "__aexit__", "__enter__", "__exit__", "__len__"]
# Users get these from kvferry, and make none.
_ANSWERS = re.compile(r"\w+State|\w+Result|\w+Totals|Freed|Taken|Loaded|Stored")


def python_facts():
    for name in [*kvferry.__all__, "__version__"]:
        yield from _facts_of(name, getattr(kvferry, name))
    yield from (f"python policy {name}" for name in kvferry.types.layers.POLICIES)


def _facts_of(name, thing):
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("kvferry")]
        private = [base for base in ours if base.__name__ not in kvferry.__all__]
        bases = (base for base in thing.__bases__ if base not in private)
        yield from (f"python {name} is a {base.__name__}" for base in bases)
        if kvferry.KvferryError in thing.__bases__:
            yield f"python {name} has the reason {thing.reason} and the code {thing.code}"
            ours.remove(kvferry.KvferryError)
        elif not (_ANSWERS.fullmatch(name) or thing.__doc__.startswith("Made by")):
            yield from _parameters(name, thing)
        for member in {member for base in ours for member in _members(base)}:
            if member in _PROTOCOLS:
                yield f"python {name} has {member}"
            elif not member.startswith("_"):
                yield from _facts_of(f"{name}.{member}", getattr(thing, member, None))
    else:
        yield f"python {name} is a value"


def _members(kind):
    yield from (*vars(kind), *inspect.get_annotations(kind))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = (
        f"{p.name}{'=' * (p.kind is p.KEYWORD_ONLY)}" for p in parameters if p.default is p.empty
    )
    awaited = ", and is awaited" * inspect.iscoroutinefunction(function)
    yield f"python {name} needs ({', '.join(required)}){awaited}"
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
            yield f"python {name} takes {each.name}={each.default!r} {where}"


def command_facts():
    yield f"variables start with {PREFIX}"
    for command in ("", "worker"):  # for the flags that are not settings
        shown = re.sub(r"\x1b.*?m", "", support.kvferry(*command.split(), "--help").stdout)
        yield from (f"flag {name}" for name in ("--version", "--config") if name in shown)
    for command in COMMANDS:
        _, *arguments = inspect.signature(run := find_command(command)).parameters
        yield f"command {command} needs ({', '.join(arguments)})"
        for key, field in settings_of(run)[1].items():
            default = "" if key in _BY_MACHINE else f"={field.default}"
            yield f"{'variable' if key in SECRETS else 'flag'} {command} {flag(key)}{default}"
            choices = get_args(field.annotation) * (get_origin(field.annotation) is Literal)
            yield from (f"flag {command} {flag(key)} takes {choice}" for choice in choices)
    yield from (f"command layout gives {field.name}" for field in fields(BlockShape))


def connector_facts():
    yield from (f"connector exports {name}" for name in kvferry_vllm.__all__)
    for function in (kvferry_vllm.adapter_identity, kvferry_vllm.build_prompt):
        yield from _parameters(f"kvferry_vllm.{function.__name__}", function)
    for key, field in Settings.model_fields.items():
        yield f"connector {key}={field.default}"
    yield from (f"SGLang's backend exports {name}" for name in kvferry_sglang.__all__)
    for key, field in SglangSettings.model_fields.items():
        yield f"SGLang's backend has {key}={field.default}"
    sample = Handoff(secret="0" * 32, tokens=1, firsts=[0], digest="", was_reset=False)
    yield f"connector hands off {sample.to_params()} as {sample.id}"


def byte_facts():
    """What neither buf nor a stored pool would notice."""
    yield f"bytes of a data port's frame: {encode_frame(Pull(rank=1)).hex()}"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        send_frame(ours, b"message")
        yield f"bytes of an attach frame: {theirs.recv(100).hex()}"
    yield f"bytes of a note: {block_metadata.FIELDS.descr[:-1]}"
    yield f"bytes of a note's end: {block_metadata.FIELDS.descr[-1]}"
    for ranks, stripe_ranks in ((1, ()), (2, (0, 1))):
        header = Header("g", 0, ranks, 8, kvferry.Format(), [], stripe_ranks=stripe_ranks).encode()
        yield f"bytes of a disk header of version {header[8]}: {json.loads(header[12:-8])}"


def metric_facts(daemons):
    pages = "".join(support.http_get(daemon.metrics, "/metrics")[1] for daemon in daemons)
    for name, kind in re.findall(r"# TYPE (kvferry_\w+) (\w+)", pages):
        yield f"metric {name} is a {kind}"
        for labels in re.findall(rf"^{name}(?:_count)?{{(.*)}}", pages, re.M):
            for key, value in re.findall(r'(\w+)="(.*?)"', labels):
                yield f"metric {name} by {key}, such as {value}"


def facts(daemons):
    """`daemons` are a leader and a worker, with a cache that has been used."""
    kinds = python_facts(), command_facts(), connector_facts(), byte_facts(), metric_facts(daemons)
    return {fact for kind in kinds for fact in kind}
