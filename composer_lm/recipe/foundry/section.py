"""One mapping of a Foundry recipe, and the operations that translate its keys. The rest go to the schema."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from composer_lm.recipe.places import Place
from data_tools.common.errors import did_you_mean

SPEED_ONLY = "left out, as the result does not depend on it"


@dataclass
class Section:
    """A mapping of the recipe, whose `values` its methods change in place."""

    values: dict[str, Any]
    place: Place
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # each note's keys

    def __truediv__(self, key: str) -> "Section":
        """The mapping under `key`. Anything else there is the schema's to refuse, and reads as empty."""
        inner = self.values.get(key)
        return Section(inner if isinstance(inner, dict) else {}, self.place / key, self.notes)

    def take(self, key: str) -> "Section":
        """The mapping under `key`, which is removed."""
        inner = self / key
        if not isinstance(self.values.pop(key, None), dict | None):
            raise inner.place.error("this does not fit here. Write a mapping, as in {key: value}.")
        return inner

    def note(self, key: str, text: str) -> None:
        self.notes[text].append((self.place / key).key)

    def default(self, **values: Any) -> None:
        """Set Foundry's defaults, where they differ from ours."""
        for key, value in values.items():
            self.values.setdefault(key, value)

    def replace(self, keys: str, text: str) -> None:
        """Remove these keys, with a note of what stands in for them."""
        for key in keys.split():
            if self.values.pop(key, None) is not None:
                self.note(key, text)

    def only(self, fix: str = "Remove it.", /, **values: Any) -> None:
        """Remove keys that have the one value that holds here, and refuse them with any other."""
        for key, value in values.items():
            if (given := self.values.pop(key, None)) not in (None, value, [], {}):
                what = "this" if isinstance(given, dict | list) else str(given).lower() if given is True else given
                raise (self.place / key).error(f"{what} is not supported. {fix}")

    def choose(self, key: str, choices: dict[Any, Any], default: Any) -> Any:
        """Remove `key`, and give what its value stands for."""
        given = self.values.pop(key, default)
        if given not in list(choices):
            raise (self.place / key).error(f"{given} is not supported. Choose {' or '.join(map(str, choices))}.")
        return choices[given]

    def drop_nulls(self, but: str = "") -> None:
        """Remove the null values, which to Foundry mean the default."""
        for key in [key for key, value in self.values.items() if value is None and key != but]:
            del self.values[key]

    def finish(self, known: Iterable[str] = ()) -> dict[str, Any]:
        """The values that are left. A key that is not `known` is refused."""
        known = list(known)
        for key in self.values:
            if key not in known:
                guess = did_you_mean(key, known) if known else ""
                raise (self.place / key).error(f"this key is not supported. {guess or 'Remove it.'}")
        return self.values
