"""The values that a sweep may give to recipe keys, written as W&B writes them."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt, model_validator

from composer_lm.recipe.places import BadKey, Place
from composer_lm.recipe.section import Section
from data_tools.common.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from optuna import Trial

Settings = dict[str, Any]  # by dotted recipe key
MOST_POINTS = 1_000_000
_MOST_CORNERS = 128
_MOST_PARAMETERS = 256
_RESERVED_KEYS = ("run_name", "run_dir", "save_folder", "autoresume", "save_overwrite")


class Parameter(Section):
    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    min: int | FiniteFloat | None = None
    max: int | FiniteFloat | None = None
    q: PositiveInt | PositiveFloat | None = None
    distribution: (
        Literal["constant", "categorical", "int_uniform", "uniform", "q_uniform"]
        | Literal["log_uniform", "q_log_uniform", "log_uniform_values", "q_log_uniform_values"]
        | None
    ) = None
    when: dict[str, Any] = Field(default_factory=dict)

    @property
    def kind(self) -> str:
        if self.distribution:
            return self.distribution
        if "value" in self.model_fields_set or self.values:
            return "categorical" if self.values else "constant"
        return "int_uniform" if isinstance(self.min, int) and isinstance(self.max, int) else "uniform"

    @model_validator(mode="after")
    def _check(self) -> "Parameter":
        needed = {"constant": {"value"}, "categorical": {"values"}}.get(self.kind, {"min", "max"})
        given = self.model_fields_set - {"distribution", "when"}
        for key in sorted(given - needed - ({"q"} if self.kind.startswith("q_") else set())):
            raise BadKey(key, f"the distribution {self.kind} has no use for it. Remove it, or name another.")
        if any(key not in given or (key != "value" and getattr(self, key) is None) for key in needed):
            raise ValueError(f"the distribution {self.kind} needs `{'` and `'.join(sorted(needed))}`. Add that.")
        if self.min is None or self.max is None:
            return self
        if self.min >= self.max:
            raise BadKey("max", "this must be above `min`. For one value, write `value`.")
        if self.kind.endswith("_values") and self.min <= 0:
            raise BadKey("min", "a log scale cannot reach zero. Raise it.")
        if self.kind == "int_uniform" and (self.min % 1 or self.max % 1):
            raise ValueError("int_uniform needs whole numbers. Change the bounds, or choose uniform.")
        if self.kind.endswith("log_uniform") and (0 < self.min < self.max < 1 or self.max > 700):
            raise BadKey("distribution", f"this takes `min` and `max` as powers of e. Write {self.kind}_values.")
        return self

    @property
    def choices(self) -> list[Any] | None:
        """Every value, if they can be counted."""
        if self.kind in ("constant", "categorical"):
            return self.values or [self.value]
        if self.kind in ("int_uniform", "q_uniform"):
            low, high = (round(bound / (self.q or 1)) for bound in self._bounds)
            if high - low > MOST_POINTS:
                raise InputError(f"{self.min} to {self.max} is over the limit of {MOST_POINTS:,} points. Narrow it.")
            return [self._rounded(n * (self.q or 1)) for n in range(low, high + 1)]
        return None

    @property
    def extremes(self) -> list[Any]:
        if self.min is None:
            return self.values or [self.value]
        return [self._rounded(bound) for bound in self._bounds]

    def suggest(self, trial: "Trial", key: str) -> Any:
        if self.min is None:  # as JSON, since Optuna stores no lists or mappings
            return json.loads(trial.suggest_categorical(key, [json.dumps(value) for value in self.extremes]))
        if self.kind == "int_uniform":
            return trial.suggest_int(key, *self.extremes)
        return self._rounded(trial.suggest_float(key, *self._bounds, log="log" in self.kind))

    def applies(self, settings: Settings) -> bool:
        return all(key in settings and settings[key] in _one_or_many(wanted) for key, wanted in self.when.items())

    @property
    def _bounds(self) -> tuple[float, float]:
        assert self.min is not None and self.max is not None
        scale = math.exp if self.kind.endswith("log_uniform") else float
        return scale(self.min), scale(self.max)

    def _rounded(self, value: float) -> float:
        if not self.kind.startswith(("q_", "int_")):
            return value
        step = self.q or 1
        return round(round(value / step) * step, 12)


@dataclass(frozen=True)
class Space:
    parameters: dict[str, Parameter]
    places: dict[str, Place]

    @classmethod
    def read(cls, written: dict[str, Any], place: Place) -> "Space":
        space = cls({}, {})
        for key, at, options in _flattened("", written, place):
            if key in _RESERVED_KEYS or key in space.parameters:
                cause = "this key is here twice" if key in space.parameters else "the sweep sets this for each trial"
                raise at.error(f"{cause}. Remove it.")
            if len(space.parameters) == _MOST_PARAMETERS:
                raise at.error(f"the parameters are over the limit of {_MOST_PARAMETERS}. Set some in the recipe.")
            with at.blamed_for(ValueError):
                parameter = Parameter.model_validate(options)
            space._check_condition(parameter, at / "when")
            space.parameters[key], space.places[key] = parameter, at
        return space

    def suggest(self, trial: "Trial") -> Settings:
        return self._point(lambda key, parameter: parameter.suggest(trial, key))

    def grid(self) -> Iterator[Settings]:
        for key in (key for key, parameter in self.parameters.items() if parameter.choices is None):
            raise self.places[key].error("a grid cannot count these. Give `values`, or choose another method.")
        return self._product({key: parameter.choices or [] for key, parameter in self.parameters.items()}, {})

    def corners(self) -> list[Settings]:
        """Every combination of listed values and bounds. If those are too many, a sample that has each value."""
        extremes = {key: parameter.extremes for key, parameter in self.parameters.items()}
        corners = list(itertools.islice(self._product(extremes, {}), _MOST_CORNERS + 1))
        if len(corners) <= _MOST_CORNERS:
            return corners
        rng = random.Random(0)

        def around(fixed: Settings) -> Settings:
            return self._point(lambda key, _: fixed.get(key, rng.choice(extremes[key])))

        reaching = self._reaching()
        corners = [around(reaching[key] | {key: value}) for key in extremes for value in extremes[key]]
        return corners + [around({}) for _ in range(_MOST_CORNERS - len(corners))]

    def _reaching(self) -> dict[str, Settings]:
        """For each parameter, settings under which it applies."""
        found: dict[str, Settings] = {}
        for key, parameter in self.parameters.items():
            found[key] = {}
            for other, wanted in parameter.when.items():
                found[key] = found[other] | found[key] | {other: _one_or_many(wanted)[0]}
        return found

    def _point(self, choose: Callable[[str, Parameter], Any]) -> Settings:
        settings: Settings = {}
        for key, parameter in self.parameters.items():
            if parameter.applies(settings):
                settings[key] = choose(key, parameter)
        return settings

    def _product(self, axes: dict[str, list[Any]], settings: Settings) -> Iterator[Settings]:
        if not axes:
            yield settings
            return
        (key, values), *rest = axes.items()
        for chosen in ({key: value} for value in values) if self.parameters[key].applies(settings) else [{}]:
            yield from self._product(dict(rest), settings | chosen)

    def _check_condition(self, parameter: Parameter, place: Place) -> None:
        for key, wanted in parameter.when.items():
            if key not in self.parameters:
                guess = did_you_mean(key, self.parameters)
                raise (place / key).error(f"a condition names a parameter that is written above it. {guess}")
            choices = self.parameters[key].choices or []
            if not (values := _one_or_many(wanted)) or any(value not in choices for value in values):
                raise (place / key).error(f"{key} does not list {wanted}. Name values from its `values`.")


def _flattened(prefix: str, written: dict[str, Any], place: Place) -> Iterator[tuple[str, Place, Any]]:
    for name, options in written.items():
        if isinstance(options, dict) and list(options) == ["parameters"] and isinstance(options["parameters"], dict):
            yield from _flattened(f"{prefix}{name}.", options["parameters"], place / name / "parameters")
        else:
            yield f"{prefix}{name}", place / name, options


def _one_or_many(wanted: Any) -> list[Any]:
    return wanted if isinstance(wanted, list) else [wanted]
