"""`kvferry cache explain`: says how far a prompt matches in each tier and group, and why."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from rich.text import Text

from kvferry import GroupState, Prompt, UnknownGroup
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import GroupName, StartupError, as_startup_error
from kvferry.daemon.text import read_text
from kvferry.types.prompt import join_keys
from kvferry.v1.cache_pb2 import CacheRequest, CacheResult, Explain
from kvferry.validation.limits import BLOCKS_PER_CACHE_CALL
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_cli.connection import CALL_TIMEOUT_S, ClientSettings
from kvferry_cli.output import OutputSettings, console, print_json
from kvferry_cli.sources import ONLY_A_FLAG
from kvferry_cli.status_view import new_table
from kvferry_vllm import adapter_identity, build_prompt

# These complete the sentence "The next block ...", for each reason that the leader gives.
_REASONS = {
    "not_stored": "was never stored in this group, or was removed too long ago to remember",
    "evicted": "was evicted to make room. A larger pool would have kept it",
    "damaged": "was found damaged, and was dropped",
    "reset": "was removed by a reset or an erase",
    "worker_lost": "was in the memory of a worker that has been restarted",
    "declined": "was declined by its store, which found no room",
    "store_failed": "was being stored, and that copy failed",
    "restoring": "may not have been restored yet, after a restart",
    "incomplete": "is cached for only some of the model's layer groups",
    "disk_stalled": "is on a disk that does not answer",
    "being_stored": "is being stored right now",
}


class ExplainSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry cache explain`."""

    group: GroupName = Field(DEFAULT_GROUP, description="The group whose lookup to explain.")
    tokens: Annotated[str | None, ONLY_A_FLAG] = Field(
        None,
        description="The prompt's token ids, as in 1,2,3 or in JSON. With -, read standard input.",
    )
    keys: Annotated[str | None, ONLY_A_FLAG] = Field(
        None, description="Instead of --tokens: the keys of its full blocks, in hexadecimal."
    )
    salt: Annotated[str | None, ONLY_A_FLAG] = Field(
        None, description="With --tokens: the request's cache salt."
    )
    adapter: Annotated[str, ONLY_A_FLAG] = Field(
        "", description="With --tokens: the request's LoRA adapter. For vLLM, give NAME=FOLDER."
    )

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if (self.tokens is None) == (self.keys is None):
            raise ValueError("give either --tokens or --keys")
        if self.keys is not None and (self.salt or self.adapter):
            raise ValueError("--salt and --adapter go with --tokens, since keys include both")
        return self


def run(settings: ExplainSettings) -> None:
    """Say how far a prompt matches in each tier and group, and what ends the match."""
    settings = settings.or_private_leader()
    with settings.client() as client:
        groups = client.state(timeout=CALL_TIMEOUT_S).groups
    if settings.group not in groups:
        known = ", ".join(groups) or "none"
        raise UnknownGroup(f"no worker of group {settings.group} has joined; groups: {known}")
    group = groups[settings.group]
    by_identity = any(pool.identity for pool in group.pools.values())

    def ask(keys: list[bytes]) -> CacheResult:
        explain = Explain(keys=join_keys(keys), keys_have_identity=by_identity)
        request = CacheRequest(group=group.name, explain=explain, timeout_s=CALL_TIMEOUT_S)
        return settings.call_cache(request).cache

    spec = ask([]).spec  # Even a call with no keys is answered with the cache's settings.
    block_tokens = spec.block_tokens
    max_keys = BLOCKS_PER_CACHE_CALL.maximum // len(spec.layer_groups)
    keys = _read_keys(settings, group, block_tokens)[:max_keys]  # A lookup goes no further either.
    explanation = ask(keys).explanation
    fields = "group", "tier", "prefix_blocks", "held_blocks", "problem"
    document = {
        "group": group.name,
        "block_tokens": block_tokens,
        "asked_blocks": len(keys),
        "hit_blocks": explanation.hit_blocks,
        "reason": explanation.reason,
        "matches": [{name: getattr(m, name) for name in fields} for m in explanation.matches],
    }
    (print_json if settings.as_json else _print_text)(document)


def _read_keys(settings: ExplainSettings, group: GroupState, block_tokens: int) -> list[bytes]:
    """Return the keys that --keys gives, or compute those of --tokens."""
    if settings.tokens is None:
        words = _read_list(settings.keys or "", "keys")
        if wrong := [word for word in words if not re.fullmatch(r"([0-9a-fA-F]{2}){16,}", word)]:
            raise StartupError(
                f"--keys takes 16 bytes or more in hexadecimal, not {wrong[0]!r:.40}"
            )
        return list(map(bytes.fromhex, words))
    words = _read_list(settings.tokens, "tokens")
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,10}", word)]:
        raise StartupError(f"--tokens takes token ids such as 1,2,3, and not {wrong[0]!r:.40}")
    with as_startup_error():
        return _build_prompt(settings, group, [int(word) for word in words], block_tokens).keys


def _read_list(text: str, name: str) -> list[str]:
    """Return the items of a list. It may be in a JSON object, as vLLM's /tokenize returns it."""
    if text == "-":
        text = read_text(Path("/dev/stdin"))
    if text.lstrip().startswith("{"):
        try:
            text = json.dumps(json.loads(text)[name])
        except (ValueError, KeyError, RecursionError):
            raise StartupError(
                f'--{name} got an object that is not JSON with "{name}". Give a list, or an object'
                f' with a list under "{name}"'
            ) from None
    if items := re.findall(r"""[^\s,\[\]"']+""", text):
        return items
    raise StartupError(f"--{name} got nothing. For standard input, kubectl exec needs -i")


def _build_prompt(
    settings: ExplainSettings, group: GroupState, tokens: list[int], block_tokens: int
) -> Prompt:
    """Return the prompt that the group's engine would make of these tokens."""
    engines = {pool.identity: name for name, pool in group.pools.items() if pool.identity}
    if not (engines or any(pool.kind == "device" for pool in group.pools.values())):
        raise StartupError(
            f"no engine is attached to group {group.name}, and a prompt's keys depend on its"
            " engine. Start the engine, or give --keys"
        )
    if not engines:
        return Prompt(tokens, block_tokens, salt=settings.salt, adapter=settings.adapter)
    (identity, pool), *others = engines.items()
    if others or not pool.startswith("vllm-"):
        raise StartupError(
            f"group {group.name} has several kinds of engine, or one other than vLLM, so its keys"
            " cannot be computed from tokens. Give --keys"
        )
    name, _, folder = settings.adapter.partition("=")
    if name and not folder:
        raise StartupError("give a vLLM engine's --adapter as NAME=FOLDER, as in --lora-modules")
    adapter = adapter_identity(name, folder) if name else ""
    return build_prompt(tokens, identity, block_tokens, cache_salt=settings.salt, adapter=adapter)


def _print_text(document: dict[str, Any]) -> None:
    asked, hit, size = document["asked_blocks"], document["hit_blocks"], document["block_tokens"]
    print(f"group {document['group']} would hit {hit:,} of {asked:,} blocks of {size} tokens.")
    if not asked:
        print("The prompt is shorter than one block.")
    elif reason := document["reason"]:
        for match in document["matches"]:
            if match["problem"] and match["prefix_blocks"] > hit:
                where = f"group {match['group']}" if match["group"] else "the object store"
                print(printable(f"More of it is in {where}, but {match['problem']}."))
                break
        print(f"The next block, from token {hit * size:,}, {_REASONS.get(reason, reason)}.")
    table = new_table("group", "tier", "prefix", "blocks held", "why it cannot be used")
    for match in document["matches"]:
        counts = f"{match['prefix_blocks']:,}", f"{match['held_blocks']:,}"
        tier, problem = match["tier"].replace("_", " "), Text(printable(match["problem"]))
        table.add_row(match["group"] or "-", tier, *counts, problem)
    console.print(table)
