"""What users' programs can depend on, as facts of one line each. A release may only add facts."""

import ast
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import kvferry
from kvferry_cli.commands import COMMANDS, find_command
from kvferry_cli.options import flag, settings_of
from tests.support import ROOT, http_get

RELEASED = Path(__file__).with_name("surface.txt")
_BY_MACHINE = {"copy_path", "copy_threads"}


def python_facts():
    for name in kvferry.__all__:
        yield from _facts_of(name, getattr(kvferry, name))


def _facts_of(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("kvferry")]
        yield from (f"python {name} is a {base.__name__}" for base in thing.__bases__)
        if kvferry.KvferryError in thing.__bases__:
            yield f"python {name} has the reason {thing.reason} and the code {thing.code}"
            ours.remove(kvferry.KvferryError)
        elif ours and not (thing.__doc__ or "").startswith("Made by"):
            yield from _parameters(name, thing)
        for member in {member for base in ours for member in _members(base)}:
            if not member.startswith("_"):
                yield from _facts_of(f"{name}.{member}", getattr(thing, member, None))


def _members(kind):
    yield from (*vars(kind), *inspect.get_annotations(kind))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty]
    yield f"python {name} needs ({', '.join(required)})"
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
            yield f"python {name} takes {each.name}={each.default!r} {where}"


def setting_facts():
    for command in COMMANDS:
        for key, field in settings_of(find_command(command))[1].items():
            default = "" if key in _BY_MACHINE else f"={field.default}"
            yield f"flag {command} {flag(key)}{default}"
    # By its path, since its package imports vLLM.
    connector = runpy.run_path(ROOT / "connectors/kvferry_vllm/settings.py")["Settings"]
    yield from (f"connector {key}={field.default}" for key, field in connector.model_fields.items())


def metric_facts(daemons):
    pages = "".join(http_get(daemon.metrics, "/metrics")[1] for daemon in daemons)
    for name, kind in re.findall(r"# TYPE (kvferry_(?!process_)\w+) (\w+)", pages):
        yield f"metric {name} is a {kind}"
        for labels in re.findall(rf"^{name}(?:_count)?{{(.*)}}", pages, re.M):
            yield from (f"metric {name} by {key}" for key in re.findall(r'(\w+)="', labels))


def facts(daemons):
    """`daemons` are a leader and a worker, with a cache that has been used."""
    return {*python_facts(), *setting_facts(), *metric_facts(daemons)}
