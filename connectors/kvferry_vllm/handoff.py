"""What a prefill engine tells a decode engine, in `kv_transfer_params`."""

import contextlib
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from kvferry import Prompt


def wants(request: Any, flag: str) -> bool:
    return isinstance(params := request.kv_transfer_params, dict) and bool(params.get(flag))


def digest_of(prompt: Prompt) -> str:
    """Of its every token, its salt and so its weights, its adapter and its media."""
    return prompt.key(len(prompt)).hex()


class Handoff(BaseModel):
    """For each layer group in turn, the blocks from its first position to the end are on offer."""

    secret: str = Field(pattern="^[0-9a-f]{32}$")
    tokens: NonNegativeInt
    firsts: list[NonNegativeInt]
    digest: str
    was_reset: bool  # so its weights may have changed

    @classmethod
    def of(cls, request: Any) -> Self | None:
        with contextlib.suppress(ValidationError):
            if wants(request, "do_remote_prefill"):
                return cls.model_validate(request.kv_transfer_params.get("kvferry"))
        return None

    @property
    def id(self) -> str:
        """Callers pass the parameters on. With any of them changed, nothing is found."""
        return blake2b(self.model_dump_json().encode(), digest_size=24).hexdigest()

    def to_params(self) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False, "kvferry": self.model_dump()}

    def places(self, cells: Sequence[tuple[int, int]], block_tokens: int) -> list[int] | None:
        """Of these layer groups and positions in the offer. None unless it has them all."""
        end = -(-self.tokens // block_tokens)
        if not all(g < len(self.firsts) and self.firsts[g] <= at < end for g, at in cells):
            return None
        starts = [0, *accumulate(end - first for first in self.firsts)]
        return [starts[group] + at - self.firsts[group] for group, at in cells]
