"""Computes the prefix cache's keys for the blocks of a prompt.

Keys form a hash chain, so a key identifies its block and everything before it:

    root   = hash(block size, salt, adapter)
    key[0] = hash(root, tokens of block 0, media that overlap block 0)
    key[1] = hash(key[0], tokens of block 1, media that overlap block 1)

Keys are the same in every process and release. Each hashed field starts with a tag and its length,
so two different prompts never encode to the same bytes. docs/cache.md specifies the encoding.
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
from kvferry.types.tenants import tenant_tag
from kvferry.v1.cache_pb2 import BlockTokens
from kvferry.validation import limits
from kvferry.validation.arguments import MAX_UINT32, check_each, check_int, set_frozen_fields
from kvferry.validation.ids import ID, Ids, as_ids

KEY_BYTES = 16


@dataclass(frozen=True)
class Media:
    """A multimodal input, such as an image, that fills `length` tokens starting at `start`."""

    start: int
    length: int
    digest: str | bytes  # This must identify both the content and its preprocessing.

    def __post_init__(self) -> None:
        start = check_int(self.start, "a media item's start", 0, MAX_UINT32)
        length = check_int(self.length, "a media item's length", 1, MAX_UINT32)
        set_frozen_fields(self, start=start, length=length)
        if not _bytes(self.digest):
            raise InvalidRequest("a media item needs a digest that is not empty")


class Prompt:
    """A sequence of tokens, with one cache key in `keys` for each of its full blocks.

    Only keys are sent to the leader, unless the cache was opened with `send_tokens=True`.
    """

    def __init__(
        self,
        tokens: Iterable[int],
        block_tokens: int,
        *,
        salt: str | bytes | None = None,
        adapter: str | bytes | None = None,
        media: Iterable[Media] = (),
        lookahead: int = 0,
        cache_salt: str | None = None,
        lora_name: str | None = None,
    ) -> None:
        """Hash `tokens` in blocks of `block_tokens`.

        Prompts share keys only if they have the same `salt`, which isolates tenants, and the same
        `adapter`, which names a LoRA's weights.

        With `lookahead`, each key also covers that many tokens after its block. A draft model such
        as EAGLE needs this, because its KV for a token depends on the next token. The last
        `lookahead` tokens then have no key yet, and `len` leaves them out.

        `cache_salt` and `lora_name` are what a router's queries call the salt and the adapter. They
        are published in KV events, and do not affect the keys. They default to `salt` and
        `adapter`, and "" means none. `cache_salt` also names the tenant for `kvferry cache erase`.
        """
        block_tokens = check_int(block_tokens, "block_tokens", 1)
        limits.BLOCK_TOKENS.check(block_tokens)
        self.block_tokens = block_tokens
        size = _field(b"B", struct.pack("<I", block_tokens))
        salt, adapter = ("" if name is None else name for name in (salt, adapter))
        self._lookahead = check_int(lookahead, "lookahead", maximum=limits.BLOCK_TOKENS.maximum)
        ahead = _field(b"L", struct.pack("<I", self._lookahead)) if self._lookahead else b""
        self._root = _digest(size, _field(b"S", salt), _field(b"A", adapter), ahead)
        self._router_names = (
            _router_name(cache_salt, salt, "cache_salt"),
            _router_name(lora_name, adapter, "lora_name"),
        )
        self._tenant = tenant_tag(salt if cache_salt is None else cache_salt)
        self.keys: list[bytes] = []
        self._tokens = bytearray()
        media = check_each(media, Media, "media must be a list of Media")
        self._media = sorted(media, key=lambda item: (item.start, item.length, _bytes(item.digest)))
        self._media_starts = [item.start for item in self._media]
        # The media that overlap each block, by position. Copies of the prompt share this, since
        # it does not depend on the tokens.
        self._media_by_block: dict[int, list[Media]] = {}
        self.extend(tokens)

    def __len__(self) -> int:
        return max(self.token_count - self._lookahead, 0)

    def __repr__(self) -> str:
        return f"<Prompt of {len(self)} tokens>"

    @property
    def token_count(self) -> int:
        """The number of tokens that the prompt has been given, including any lookahead."""
        return len(self._tokens) // ID.itemsize

    def extend(self, tokens: Iterable[int]) -> None:
        """Append tokens, and add a key for each block that they complete."""
        self._tokens += as_tokens(tokens).tobytes()
        for position in range(len(self.keys), len(self) // self.block_tokens):
            self.keys.append(self._hash_block(position, self.block_tokens))

    def copy(self) -> Self:
        """Return a copy that can be extended independently, without hashing anything again."""
        clone = copy.copy(self)
        clone.keys, clone._tokens = self.keys.copy(), self._tokens.copy()
        return clone

    def key(self, tokens: int) -> bytes:
        """Return the key of the first `tokens` tokens, which may end in a partial block."""
        tokens = check_int(tokens, "the length of a prefix of this prompt", maximum=len(self))
        full, rest = divmod(tokens, self.block_tokens)
        return self._hash_block(full, rest) if rest else self._key_before(full)

    def _key_before(self, position: int) -> bytes:
        return self.keys[position - 1] if position else self._root

    def _hash_block(self, position: int, tokens: int) -> bytes:
        """Return the key of the first `tokens` tokens of the block at `position`."""
        start = position * self.block_tokens
        end = start + tokens + self._lookahead
        content = self._tokens[start * ID.itemsize : end * ID.itemsize]
        media = (
            _field(b"M", struct.pack("<qQ", item.start - start, item.length) + _bytes(item.digest))
            for item in self._media_in_block(position)
            if item.start < end
        )
        return _digest(_field(b"P", self._key_before(position)), _field(b"T", content), *media)

    def _media_in_block(self, position: int) -> list[Media]:
        """Return the media in a block or its lookahead. The previous block must be hashed."""
        if not self._media:
            return []
        if position not in self._media_by_block:
            start = position * self.block_tokens
            previous = self._media_by_block[position - 1] if position else []
            continued = [item for item in previous if start < item.start + item.length]
            first = bisect_left(self._media_starts, start + self._lookahead) if position else 0
            end = bisect_left(self._media_starts, start + self.block_tokens + self._lookahead)
            self._media_by_block[position] = continued + self._media[first:end]
        return self._media_by_block[position]


def encode_block_tokens(prompt: Prompt, first: int, end: int) -> BlockTokens | None:
    """Return what KV events need of the full blocks in `range(first, end)`, or None if nothing.

    The range is cut short at the limit of one call, and at the first block with media, whose KV
    does not follow from its tokens.
    """
    block_tokens, (cache_salt, lora_name) = prompt.block_tokens, prompt._router_names
    end = min(end, first + limits.TOKENS_PER_CACHE_CALL.maximum // block_tokens)
    if prompt._media:
        end = min(end, prompt._media[0].start // block_tokens)
    if first >= end or cache_salt is None or lora_name is None:
        return None
    block_bytes = block_tokens * ID.itemsize
    ids = bytes(prompt._tokens[first * block_bytes : end * block_bytes])
    return BlockTokens(first_block=first, ids=ids, cache_salt=cache_salt, lora_name=lora_name)


def tenant_of(prompt: Prompt | Sequence[bytes]) -> int:
    """Return a prompt's tenant tag, or zero for a list of keys, whose salt is not known."""
    return prompt._tenant if isinstance(prompt, Prompt) else 0


def as_tokens(tokens: Iterable[int]) -> Ids:
    """Return token ids as a read-only array of unsigned 32-bit integers."""
    try:
        return as_ids(tokens)
    except KvferryError:
        raise InvalidRequest("tokens must be a sequence of integers that fit 32 bits") from None


def join_keys(keys: Sequence[bytes]) -> bytes:
    """Return keys joined end to end, as requests carry them.

    The keys may be an engine's own block hashes. A hash that is longer than a key is hashed again
    rather than truncated, so that all of its bytes count.
    """
    with contextlib.suppress(TypeError):
        lengths = set(map(len, keys))
        if lengths <= {KEY_BYTES}:
            return b"".join(keys)
        if min(lengths) >= KEY_BYTES:
            return b"".join(
                key if len(key) == KEY_BYTES else _digest(_field(b"K", key)) for key in keys
            )
    raise InvalidRequest(f"give a Prompt, or block hashes of {KEY_BYTES} bytes or more")


def _router_name(given: str | None, default: str | bytes, what: str) -> str | None:
    """Return a salt's or an adapter's name for KV events, or None if events cannot carry it.

    That is no error, because the name may come from an engine's user, whose prompt is still cached.
    """
    if not isinstance(given, str | None):
        raise InvalidRequest(f"{what} must be str, not {type(given)}")
    name = (default or "") if given is None else given
    with contextlib.suppress(UnicodeError):
        if isinstance(name, str) and len(name.encode()) <= limits.ROUTER_NAME_BYTES.maximum:
            return name
    return None


def _bytes(value: str | bytes | bytearray) -> bytes:
    if not isinstance(value, str | bytes | bytearray):
        raise InvalidRequest(
            f"a salt, an adapter or a digest must be str or bytes, not {type(value)}"
        )
    return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)


def _field(tag: bytes, value: str | bytes | bytearray) -> bytes:
    """Encode one input of a hash as its tag, its length and its content."""
    content = _bytes(value)
    return tag + struct.pack("<Q", len(content)) + content


def _digest(*fields: bytes) -> bytes:
    return blake2b(b"".join(fields), digest_size=KEY_BYTES, person=b"kvferry.key.1").digest()
