import itertools
import random
import struct
from hashlib import blake2b

import numpy as np
import pytest

from kvferry import InvalidRequest, Media, Prompt


def digest_of(fields):
    spelt = (tag.encode() + struct.pack("<Q", len(value)) + value for tag, value in fields)
    return blake2b(b"".join(spelt), digest_size=16, person=b"kvferry.key.1").digest()


def test_keys_never_change():
    plain = Prompt(range(9), 4)
    rich = Prompt([7, 2**32 - 1], 2, salt="é", adapter=b"\0", media=[Media(1, 5, "cat")])
    assert [
        key.hex() for key in (plain.key(0), *plain.keys, plain.key(len(plain)), *rich.keys)
    ] == [
        "15b5fe95901fa9780681c0612fad992f",
        "2031b8e8c0e99005834e88f032640a46",
        "a35c8f1739250bf1ab34ab824848fd8d",
        "2ff24616a8dc42d8bc8bf7508cbd50c4",
        "ea925dd1f22137f5c7743b42e090ddd7",
    ]


@pytest.mark.parametrize("tokens", [-1, 10])
def test_there_is_no_key_beyond_the_prompt(tokens):
    with pytest.raises(InvalidRequest, match="prompt must be an integer from 0 to 9,"):
        Prompt(range(9), 4).key(tokens)


def test_keys_are_spelt_as_documented():
    def digest(**fields):
        return digest_of(fields.items())

    root = digest(B=struct.pack("<I", 1), S=b"salt", A=b"")
    first = digest(P=root, T=struct.pack("<I", 5), M=struct.pack("<qQ", 0, 2) + b"cat")
    second = digest(P=first, T=struct.pack("<I", 6), M=struct.pack("<qQ", -1, 2) + b"cat")
    assert Prompt([5, 6], 1, salt="salt", media=[Media(0, 2, b"cat")]).keys == [first, second]


def test_media_changes_the_keys_from_its_own_block_on():
    plain, shown = Prompt(range(12), 4), Prompt(range(12), 4, media=[Media(5, 1, "cat")])
    assert [a == b for a, b in zip(plain.keys, shown.keys, strict=True)] == [True, False, False]
    assert [plain.key(n) == shown.key(n) for n in (5, 6)] == [True, False]


def test_a_prompt_may_grow_and_take_any_kind_of_sequence():
    prompt = Prompt(np.arange(3), 4)
    prompt.extend(iter([3, 4]))
    prompt.extend((5, 6, 7))
    assert (prompt.keys, repr(prompt)) == (Prompt(range(8), 4).keys, "<Prompt of 8 tokens>")


@pytest.mark.parametrize("tokens", ["text", [-1], [2**32], [1.0], [[1]]])
def test_what_is_not_tokens_is_refused(tokens):
    with pytest.raises(InvalidRequest, match="tokens must be"):
        Prompt(tokens, 4)


@pytest.mark.parametrize("seed", range(20))
def test_each_key_has_the_media_that_overlap_its_tokens_however_the_prompt_grew(seed):
    draw = random.Random(seed)
    places = [(draw.randrange(44), draw.choice([1, 2, 4, 9, 2**32 - 1])) for _ in range(seed)]
    media = sorted((start, length, draw.randbytes(1)) for start, length in places)
    shuffled = [Media(*item) for item in draw.sample(media, len(media))]
    prompt = Prompt(range(cut := draw.randrange(40)), 4, media=shuffled)
    twin = prompt.copy()
    twin.extend(range(cut, 40))
    prompt.extend(range(cut, 40))
    for end in range(1, 41):
        first = (end - 1) // 4 * 4
        fields = [("P", prompt.key(first)), ("T", np.arange(first, end, dtype="<u4").tobytes())]
        fields += [
            ("M", struct.pack("<qQ", start - first, length) + content)
            for start, length, content in media
            if start < end and first < start + length
        ]
        assert prompt.key(end) == twin.key(end) == digest_of(fields)


def test_the_work_of_hashing_media_grows_with_blocks_plus_media_and_not_their_product():
    def count_reads(images):
        reads = itertools.count()

        class Counted(Media):
            def __getattribute__(self, name):
                next(reads)
                return super().__getattribute__(name)

        media = [Counted(0, 8 * images, "a sound that lasts throughout")]
        media += [Counted(8 * n + 1, 6, "cat") for n in range(images)]
        prompt = Prompt(range(4 * images), 4, media=media)
        for token in range(4 * images):
            prompt.extend([token])
            prompt.key(token)
        return next(reads)

    assert count_reads(400) < 6 * count_reads(100)
