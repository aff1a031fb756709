"""Reads checked values from the language model's part of a Hugging Face config.json.

A config leaves out what equals its family's default, and the defaults differ between families. So
a missing key is derived only for families known to derive it; otherwise it is refused by name.
"""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from kvferry.daemon.logs import printable
from kvferry.validation import limits
from kvferry_worker.model import config_keys

_T = TypeVar("_T")

CURE = "give --block-bytes instead, or let the first engine to attach set the format"
# Different model families use these names for the same key.
_NESTED = "text_config", "llm_config", "language_config", "thinker_config"
LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"


class Config:
    """The language model's part of a config, which a multimodal model nests in a section.

    `keys` holds that part, `text_path` names the sections that lead to it, and `family` is its
    model_type. `entries` lists the active keys of the whole document, at any depth.
    """

    def __init__(self, document: Any) -> None:
        if not isinstance(document, dict):
            raise ValueError("expected a JSON object")
        self.dtype, self.family = None, ""
        self.text_path: tuple[str, ...] = ()
        self.whole = document
        self._prefix = ""  # Errors put this before the name of a key.
        while True:
            self.family = str(document.get("model_type") or self.family)
            # The outermost dtype counts. If that is float32, a nested section's is preferred.
            if self.dtype in (None, "float32"):
                self.dtype = document.get("dtype") or document.get("torch_dtype") or self.dtype
            inner = [key for key in _NESTED if isinstance(document.get(key), dict)]
            if not inner:
                break
            self.text_path += (inner[0],)
            document = document[inner[0]]
        attention = document.get("attn_config")
        self.keys: dict[str, Any] = (attention if isinstance(attention, dict) else {}) | document
        self.entries = list(config_keys.active_entries(self.whole, self.text_path))

    def number(self, *names: str) -> int | None:
        """Return the value of the first of `names` that is set, or None."""
        for name in names:
            if (value := self.keys.get(name)) is not None:
                return whole_number(self._prefix + name, value)
        return None

    def required(self, *names: str) -> int:
        """Return the value of the first of `names` that is set, or raise ValueError."""
        value = self.number(*names)
        if value is None:
            raise self.missing(names[0])
        return value

    def section(self, name: str) -> "Config":
        """Return a view whose `keys` are a section's, or raise ValueError if there is none."""
        keys = self.keys.get(name)
        if keys is None:
            raise self.missing(name)
        if not isinstance(keys, dict):
            raise ValueError(f"{self._prefix}{name} must be an object, not {keys!r:.60}")
        view = copy.copy(self)
        view.keys, view._prefix = keys, f"{self._prefix}{name}."
        return view

    def layer_count(self) -> int:
        """Return the number of layers, which is small enough to list them."""
        layers, most = self.required(*LAYERS), limits.SEGMENTS_PER_BLOCK.maximum
        if layers > most:
            raise ValueError(f"{LAYERS[0]} must be at most {most}, not {layers}")
        return layers

    def per_layer(
        self, name: str, meanings: Mapping[Any, _T], count: int | None = None
    ) -> list[_T]:
        """Return what each entry means in a key that lists the layers' kinds.

        Entries after the first `count` are for draft layers, and are left out. Raise ValueError
        if there are fewer, or if `meanings` does not have one of them.
        """
        kinds = self.keys.get(name)
        if kinds is None:
            raise self.missing(name)
        if not isinstance(kinds, list | str):
            raise ValueError(f"{name} must list each layer's kind, not {kinds!r:.60}")
        if count and len(kinds) < count:
            raise ValueError(f"{name} lists {len(kinds)} layers, but the model has {count}")
        for kind in kinds[:count]:
            if isinstance(kind, dict | list) or kind not in meanings:
                raise unsupported(name, f"unknown layers ({kind!r:.40})")
        return [meanings[kind] for kind in kinds[:count]]

    def check_derivable(self, name: str, families: set[str]) -> None:
        """Raise ValueError unless `name` is an explicit null, or the family derives it."""
        if self.family not in families and name not in self.keys:
            raise self.missing(name)

    def missing(self, name: str) -> ValueError:
        """Return the error for a key that is needed and absent."""
        return ValueError(
            f"{self._prefix}{name} is left to a default that kvferry will not guess;"
            f" add it to the file, {CURE}"
        )


def whole_number(name: str, value: Any) -> int:
    """Return a key's value as a positive integer, or raise ValueError."""
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # The value is listed for each layer, and all layers agree.
    if type(value) not in (int, float) or not 0 < value < 1 << 31 or value % 1:
        raise ValueError(f"{name} must be one positive whole number, not {value!r:.60}")
    return int(value)


def unsupported(name: str, feature: str) -> ValueError:
    """Return the error for a key that enables a feature whose size is not known."""
    return ValueError(
        f"{printable(name):.200} means that the model has {feature}, whose size cannot be"
        f" computed from a config; {CURE}"
    )
