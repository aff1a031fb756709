"""Keys for the blocks of a prompt. Each is a digest of its block and of everything before it.

They are the same in every process and release. Every field is tagged and has its length before it,
so no two different prompts are spelt alike. docs/cache.md has the details.
"""

import contextlib
import copy
import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

from kvferry.errors import InvalidRequest, KvferryError
from kvferry.validation import limits
from kvferry.validation.arguments import MAX_UINT32, check_each, check_whole, keep_checked
from kvferry.validation.ids import ID, Ids, as_ids

KEY_BYTES = 16


@dataclass(frozen=True)
class Media:
    """An image, a sound or the like, which `length` tokens from `start` on stand for."""

    start: int
    length: int
    digest: str | bytes  # names its content, and how it was processed

    def __post_init__(self) -> None:
        start = check_whole(self.start, "a medium's start", 0, MAX_UINT32)
        length = check_whole(self.length, "a medium's length", 1, MAX_UINT32)
        keep_checked(self, start=start, length=length)
        if not _bytes(self.digest):
            raise InvalidRequest("a medium needs a digest")


class Prompt:
    """Tokens, with the keys of their full blocks. Only keys ever leave the process."""

    def __init__(
        self,
        tokens: Iterable[int],
        block_tokens: int,
        *,
        salt: str | bytes | None = None,
        adapter: str | bytes | None = None,
        media: Iterable[Media] = (),
    ) -> None:
        """`salt` keeps tenants apart, and `adapter` names the weights of a LoRA."""
        limits.BLOCK_TOKENS.check(block_tokens := check_whole(block_tokens, "block_tokens", 1))
        self.block_tokens = block_tokens
        size = _field(b"B", struct.pack("<I", block_tokens))
        salt, adapter = ("" if name is None else name for name in (salt, adapter))
        self._root = _digest(size, _field(b"S", salt), _field(b"A", adapter))
        self.keys: list[bytes] = []
        self._tokens = bytearray()
        media = check_each(media, Media, "media is a list of Media")
        self._media = sorted(media, key=lambda item: (item.start, item.length, _bytes(item.digest)))
        self._media_starts = [item.start for item in self._media]
        # The media that overlap each block, by position. Copies of the prompt share this, since
        # it does not depend on the tokens.
        self._media_by_block: dict[int, list[Media]] = {}
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self._tokens) // ID.itemsize

    def __repr__(self) -> str:
        return f"<Prompt of {len(self)} tokens>"

    def extend(self, tokens: Iterable[int]) -> None:
        self._tokens += as_tokens(tokens).tobytes()
        for position in range(len(self.keys), len(self) // self.block_tokens):
            self.keys.append(self._hash_block(position, self.block_tokens))

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.keys, twin._tokens = self.keys.copy(), self._tokens.copy()
        return twin

    def key(self, tokens: int) -> bytes:
        """The key that names its first `tokens`, whether or not they end a block."""
        tokens = check_whole(tokens, f"a prefix of a prompt of {len(self)} tokens", most=len(self))
        full, rest = divmod(tokens, self.block_tokens)
        return self._hash_block(full, rest) if rest else self._key_before(full)

    def _key_before(self, position: int) -> bytes:
        return self.keys[position - 1] if position else self._root

    def _hash_block(self, position: int, tokens: int) -> bytes:
        start = position * self.block_tokens
        content = self._tokens[start * ID.itemsize : (start + tokens) * ID.itemsize]
        media = (
            _field(b"M", struct.pack("<qQ", item.start - start, item.length) + _bytes(item.digest))
            for item in self._media_in_block(position)
            if item.start < start + tokens
        )
        return _digest(_field(b"P", self._key_before(position)), _field(b"T", content), *media)

    def _media_in_block(self, position: int) -> list[Media]:
        """The media that overlap a block, in order. The block before it must have been hashed."""
        if not self._media:
            return []
        if position not in self._media_by_block:
            start = position * self.block_tokens
            previous = self._media_by_block[position - 1] if position else []
            continued = [item for item in previous if start < item.start + item.length]
            first = bisect_left(self._media_starts, start)
            end = bisect_left(self._media_starts, start + self.block_tokens)
            self._media_by_block[position] = continued + self._media[first:end]
        return self._media_by_block[position]


def as_tokens(tokens: Iterable[int]) -> Ids:
    try:
        return as_ids(tokens)
    except KvferryError:
        raise InvalidRequest("tokens must be a sequence of integers that fit 32 bits") from None


def join_keys(keys: Sequence[bytes]) -> bytes:
    """An engine's own digests serve as keys; a longer one is hashed, so that all of it counts."""
    with contextlib.suppress(TypeError):
        lengths = set(map(len, keys))
        if lengths <= {KEY_BYTES}:
            return b"".join(keys)
        if min(lengths) >= KEY_BYTES:
            return b"".join(
                key if len(key) == KEY_BYTES else _digest(_field(b"K", key)) for key in keys
            )
    raise InvalidRequest(f"give a Prompt, or digests of {KEY_BYTES} bytes or more")


def _bytes(value: str | bytes | bytearray) -> bytes:
    if not isinstance(value, str | bytes | bytearray):
        raise InvalidRequest(f"a salt, an adapter or a digest is text or bytes, not {type(value)}")
    return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)


def _field(tag: bytes, value: str | bytes | bytearray) -> bytes:
    content = _bytes(value)
    return tag + struct.pack("<Q", len(content)) + content


def _digest(*fields: bytes) -> bytes:
    return blake2b(b"".join(fields), digest_size=KEY_BYTES, person=b"kvferry.key.1").digest()
