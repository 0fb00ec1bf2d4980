"""Reading the values of a row by their names, however those are cased and spaced."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from data_tools.common.errors import Unusable

Values = Mapping[str, Any]
_MOST_NAMES = 200  # a file whose keys are all different must not fill the memory


@dataclass
class FieldUse:
    """Reads fields, and remembers which of those that it has seen were never asked for."""

    _seen: dict[str, Any] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)
    warnings: dict[str, None] = field(default_factory=dict)

    @property
    def unread(self) -> list[str]:
        return [name for name in self._seen if name not in self._read]

    def see(self, values: Values) -> None:
        if not values.keys() <= self._seen.keys() and len(self._seen) < _MOST_NAMES:
            self._seen |= dict.fromkeys(values)

    def add(self, other: "FieldUse") -> None:
        self.see(other._seen)
        self._read |= other._read
        self.warnings |= other.warnings

    def read(self, *names: str) -> None:
        self._read.update(names)

    def warn(self, warning: str) -> None:
        self.warnings[warning] = None

    def has_read(self, name: str) -> bool:
        return name in self._read

    def optional(self, values: Values, *names: str) -> Any:
        """The first of these fields that holds something, or None."""
        found = [key for name in names for key in values if normalized(key) == name]
        for key in found:
            self._read.add(key)
            if not is_blank(values[key]):
                return values[key]
        return None


@lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """A column's name in lower case with underscores, for comparing names."""
    return "_".join(name.replace("\ufeff", "").casefold().replace("-", " ").split()).strip('"')


def is_blank(value: Any) -> bool:
    """Whether a cell is empty, in any of the ways that tables write that, NaN among them."""
    return value is None or value in ("", [], {}) or value != value


def value_of(name: str, values: Values) -> Any:
    try:
        return values[name]
    except KeyError:
        for other in values:
            if normalized(other) == normalized(name):
                return values[other]
        raise Unusable(f"it has no field '{name}'") from None


def text_of(name: str, values: Values) -> str:
    return as_text(name, value_of(name, values))


def as_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise Unusable(f"'{name}' is {'null' if text is None else reprlib.repr(text)}, not a string")
    if not text.isascii():
        try:
            text.encode("utf-16-le")  # the fastest codec that refuses surrogates
        except UnicodeEncodeError as error:
            raise Unusable(f"'{name}' holds {text[error.start]!a}, which is half of a surrogate pair") from None
    return text


def as_json(name: str, value: Any, kind: str) -> Any:
    """A list or a mapping, which a CSV cell must hold as JSON. `kind` describes it for a message."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unusable(f"'{name}' is text, not a JSON {kind}") from None


def without_nulls(value: Any) -> Any:
    """Remove null fields. Arrow gives every mapping of a column all the keys that any has, filled with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
