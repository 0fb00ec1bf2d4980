"""Where each key of a recipe was written, so that a message can point at it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.secrets import without_secrets


@dataclass(frozen=True)
class Place:
    """A dotted key. `origins` maps dotted keys to `file:line`."""

    key: str = ""
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __truediv__(self, name: object) -> "Place":
        return Place(f"{self.key}.{name}".lstrip("."), self.origins)

    def __str__(self) -> str:
        return ": ".join(part for part in (self.origin, self.key) if part)

    @property
    def origin(self) -> str:
        """Where this key was written, or else the nearest section around it."""
        written = self.key
        while written and written not in self.origins:
            written = written.rpartition(".")[0]
        return self.origins.get(written, "")

    def below(self, value: Any) -> Iterator["Place"]:
        """The place of every key in `value`, at any depth."""
        for name, inner in _parts(value):
            yield self / name
            yield from (self / name).below(inner)

    def error(self, message: object) -> InputError:
        return InputError(f"{self}: {message}")

    @contextmanager
    def blamed_for(self, kind: type[Exception]) -> Iterator[None]:
        """Report an error of this kind as a mistake at this key. pydantic's complaints are a kind of `ValueError`."""
        try:
            yield
        except kind as error:
            raise (self.explain(error) if isinstance(error, ValidationError) else self.error(error)) from None

    def explain(self, failure: ValidationError) -> InputError:
        """The first of pydantic's complaints about the value at this place, as one message."""
        complaints = [(self._follow(error["loc"]), error) for error in failure.errors()]
        place, first = complaints[0]
        if first["type"] == "value_error":
            cause = first["ctx"]["error"]
            return (place / cause.key if isinstance(cause, BadKey) else place).error(cause)
        if first["type"] == "missing" and isinstance(first["input"], list):
            return place.error(f"{first['input']} is too short. Add the missing items.")
        if first["type"] == "missing":
            return (place / first["loc"][-1]).error("this key is required. Add it to the recipe.")
        # Each member of a union makes its own complaint.
        return place.error(_misfit(first["input"], [error for at, error in complaints if at == place]))

    def refuse_booleans_as_numbers(self, given: Any, validated: Any) -> None:
        """Refuse true for 1, which pydantic takes. Its strict mode would also refuse `1e3` or a number in a string."""
        if isinstance(given, bool) and not isinstance(validated, bool):
            raise self.error(f"{_as_yaml(given)} does not fit here. Write a number.")
        counterparts = dict(_parts(validated))
        for name, inner in _parts(given):
            (self / name).refuse_booleans_as_numbers(inner, counterparts.get(name, inner))

    def _follow(self, location: Sequence[object]) -> "Place":
        """The place of an error's location, without the steps that nobody wrote, such as a union's member names."""
        place = self
        for name in location:
            if (place / name).key in self.origins:
                place /= name
        return place


class BadKey(ValueError):
    """Raised by a section's validator, to blame one of its keys."""

    def __init__(self, key: object, message: str) -> None:
        super().__init__(message)
        self.key = key


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()


def _misfit(value: Any, errors: Sequence[Mapping[str, Any]]) -> str:
    wanted = " or ".join(dict.fromkeys(map(_wanted, errors)))
    choices = re.findall("'(.*?)'", " ".join(e["msg"] for e in errors if e["type"] in ("literal_error", "enum")))
    guess = did_you_mean(value, choices)
    return f"{_as_yaml(value)} does not fit here. Write {wanted}." + (f" {guess}" if guess.endswith("?") else "")


def _wanted(error: Mapping[str, Any]) -> str:
    kind, message = error["type"], error["msg"]
    if kind in ("dict_type", "model_type", "dataclass_type"):
        return "a mapping, as in {key: value}"
    if kind in ("list_type", "tuple_type"):
        return "a list, as in [a, b]"
    if kind.startswith("byte_size"):
        return "a size, as in 20gb"
    if kind.startswith(("greater_than", "less_than")):
        return message.replace("Input should be", "a number")
    if wanted := re.match("Input should be (.*?)(, (unable|got) .*)?$", message):
        return wanted[1]
    return f"something else ({message})"


def _as_yaml(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(without_secrets(value))
