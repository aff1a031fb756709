"""`Format`, which says what a block's bytes mean, and the rules for comparing formats."""

from dataclasses import asdict, dataclass, fields, replace

from kvferry.errors import FormatMismatch, InvalidRequest
from kvferry.v1 import types_pb2
from kvferry.validation import limits
from kvferry.validation.arguments import MAX_UINT32, check_int, check_type, set_frozen_fields


@dataclass(frozen=True, kw_only=True)
class Format:
    """Describes the KV in a group's blocks, so that it never reaches an engine that misreads it.

    A field left at its default is unstated. Within a group, an unstated field agrees with any
    value. Between groups, the formats must be identical, except in `split` if both groups have
    stated their shards.
    """

    model_id: str = ""  # This names the weights, since fine-tunes share all other fields.
    dtype: str = ""
    block_tokens: int = 0
    shape: str = ""  # The KV of one token, such as "32 layers, 8 KV heads of 128".
    order: str = ""  # The order of values within a block, in the engine's own terms.
    split: str = ""  # How the ranks split the model, such as "tensor 2".

    def __post_init__(self) -> None:
        block_tokens = check_int(self.block_tokens, "block_tokens", 0, MAX_UINT32)
        set_frozen_fields(self, block_tokens=block_tokens)
        for name in (field.name for field in fields(self) if field.type is str):
            check_format_text(getattr(self, name), f"a format's {name}")


def check_format_text(text: str, what: str) -> str:
    """Return a field of a format, or an engine's identity. Raise unless it is short, plain text."""
    check_type(text, str, f"{what} must be a string")
    limits.FORMAT_FIELD_BYTES.check(len(text.encode(errors="replace")))
    if not text.isprintable():
        raise InvalidRequest(f"{what} must be printable text, not {text!r}")
    return text


def without_model_id(format: Format) -> Format:
    """Return the part of a format that says how the bytes are laid out."""
    return replace(format, model_id="")


def merge_formats(ours: Format, theirs: Format) -> Format:
    """Return a format with every field that either one states.

    Raise FormatMismatch if both state a field and their values differ.
    """
    stated = {name: value for name, value in asdict(theirs).items() if value}
    for name, value in stated.items():
        if getattr(ours, name) and getattr(ours, name) != value:
            raise mismatch(name, getattr(ours, name), value)
    return replace(ours, **stated)


def check_same_format(ours: Format, theirs: Format) -> None:
    """Raise FormatMismatch if any field differs, even if only one of the formats states it."""
    for name, value in asdict(theirs).items():
        if getattr(ours, name) != value:
            raise mismatch(name, getattr(ours, name), value)


def encode_format(format: Format) -> types_pb2.Format:
    """Return the protobuf form of a format."""
    return types_pb2.Format(**asdict(format))


def decode_format(message: types_pb2.Format) -> Format:
    """Return the validated format that a message describes."""
    return Format(**{field.name: getattr(message, field.name) for field in fields(Format)})


def mismatch(field: str, ours: object, theirs: object) -> FormatMismatch:
    """Return the error for a field whose value is `ours` here, but `theirs` in what arrived."""
    expected, got = (repr(value) if value else "no value" for value in (ours, theirs))
    message = f"the formats differ in {field}: expected {expected}, got {got}"
    return FormatMismatch(message, field=field)
