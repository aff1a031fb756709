"""The transfer parameters that a prefill engine sends a decode engine, in `kv_transfer_params`.

Engines of different releases exchange these parameters, so their names and order are fixed. This
file does not import vLLM, or any module that does, so that the release tests can run it alone.
"""

import contextlib
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from kvferry import Prompt


def has_flag(request: Any, flag: str) -> bool:
    """Return whether `flag` is set in the request's `kv_transfer_params`."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def prompt_digest(prompt: Prompt) -> str:
    """Return a digest of the prompt's tokens, adapter, media and salt.

    The salt includes the engine's identity.
    """
    return prompt.key(len(prompt)).hex()


class Handoff(BaseModel):
    """Describes the blocks that a prefill engine has offered for one request.

    The offer lists the layer groups one after another. For each it has the blocks from that group's
    first position to the end of `tokens`.
    """

    # A random value, which makes the handoff's id impossible to guess.
    secret: str = Field(pattern="^[0-9a-f]{32}$")
    # The number of the prompt's tokens whose KV is on offer.
    tokens: NonNegativeInt
    # Each layer group's first position. It is above zero where a sliding window has moved on.
    firsts: list[NonNegativeInt]
    # The `prompt_digest`, with which the decode engine checks that it would compute the same KV.
    digest: str
    # Whether the prefill engine's cache has been reset, so that its weights may have changed.
    was_reset: bool

    @classmethod
    def from_request(cls, request: Any) -> Self | None:
        """Return the handoff in a decode request's parameters, or None if there is no valid one."""
        with contextlib.suppress(ValidationError):
            if has_flag(request, "do_remote_prefill"):
                return cls.model_validate(request.kv_transfer_params.get("kvferry"))
        return None

    @property
    def id(self) -> str:
        """The name under which the leader knows the offer.

        It is a digest of every field, so parameters that were altered on the way match no offer.
        """
        return blake2b(self.model_dump_json().encode(), digest_size=24).hexdigest()

    def to_params(self) -> dict[str, Any]:
        """Return the `kv_transfer_params` for the decode request."""
        return {"do_remote_prefill": True, "do_remote_decode": False, "kvferry": self.model_dump()}

    def indices_in_offer(
        self, wanted: Sequence[tuple[int, int]], ends: Sequence[int]
    ) -> list[int] | None:
        """Return the index in the offer of each wanted pair of a layer group and a position.

        `ends` has the position after each layer group's last block. Return None if the offer lacks
        any of the wanted blocks.
        """
        if len(ends) != len(self.firsts):
            return None
        offered = list(map(range, self.firsts, ends))
        if not all(position in offered[layer_group] for layer_group, position in wanted):
            return None
        layer_group_starts = [0, *accumulate(map(len, offered))]
        return [
            layer_group_starts[layer_group] + position - self.firsts[layer_group]
            for layer_group, position in wanted
        ]
