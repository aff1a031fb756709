"""What a block's bytes mean. Blocks never cross between formats that disagree."""

from dataclasses import asdict, dataclass, fields, replace

from kvferry.errors import FormatMismatch, InvalidRequest
from kvferry.v1 import types_pb2
from kvferry.validation import limits
from kvferry.validation.arguments import MAX_UINT32, check_kind, check_whole, keep_checked


@dataclass(frozen=True, kw_only=True)
class Format:
    """A field left at its default is not stated, and agrees with any value."""

    model_id: str = ""  # names the weights: fine-tunes share everything else
    dtype: str = ""
    block_tokens: int = 0
    shape: str = ""  # what the model keeps for a token
    order: str = ""  # the order of values within a block, in the engine's own words
    split: str = ""  # how the ranks split the model

    def __post_init__(self) -> None:
        keep_checked(
            self, block_tokens=check_whole(self.block_tokens, "block_tokens", 0, MAX_UINT32)
        )
        for name in (field.name for field in fields(self) if field.type is str):
            value = check_kind(getattr(self, name), str, f"a format's {name} is text")
            limits.FORMAT_FIELD_BYTES.check(len(value.encode(errors="replace")))
            if not value.isprintable():
                raise InvalidRequest(f"a format's fields are printable text, not {value!r}")


def merge_formats(ours: Format, theirs: Format) -> Format:
    """All that either states. Raises FormatMismatch where both do, differently."""
    stated = {name: value for name, value in asdict(theirs).items() if value}
    for name, value in stated.items():
        if getattr(ours, name) and getattr(ours, name) != value:
            raise mismatch(name, getattr(ours, name), value)
    return replace(ours, **stated)


def check_same_format(ours: Format, theirs: Format) -> None:
    """Stricter than merging: a field that only one of them states is a difference too."""
    for name, value in asdict(theirs).items():
        if getattr(ours, name) != value:
            raise mismatch(name, getattr(ours, name), value)


def encode_format(format: Format) -> types_pb2.Format:
    return types_pb2.Format(**asdict(format))


def decode_format(message: types_pb2.Format) -> Format:
    return Format(**{field.name: getattr(message, field.name) for field in fields(Format)})


def mismatch(field: str, ours: object, theirs: object) -> FormatMismatch:
    values = ", not ".join(repr(value) if value else "unstated" for value in (ours, theirs))
    return FormatMismatch(f"the formats differ in {field}: it is {values}", field=field)
