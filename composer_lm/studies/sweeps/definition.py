"""A sweep file: W&B's format, with a `recipe` in place of its `program`."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from composer_lm.distributed.launcher import MOST_RANKS
from composer_lm.recipe.loading import as_overrides, load_recipe, merged_recipe
from composer_lm.recipe.places import BadKey, Place
from composer_lm.recipe.section import Section, Seed
from composer_lm.studies.files import read_study
from composer_lm.studies.sweeps.space import MOST_POINTS, Settings, Space
from data_tools.common.storage import Store, is_url

_LARGEST_GRID = 10_000
_MOST_SEEDS = 100


class Objective(Section):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"
    target: float | None = None
    summary: Literal["best", "last"] = "best"

    @property
    def sign(self) -> int:
        """The sign under which a lower `sign * value` is always better."""
        return 1 if self.goal == "minimize" else -1

    def of(self, values: Sequence[float]) -> float | None:
        """A trial's value, from all that it has logged."""
        counted = filter(math.isfinite, values[-1:] if self.summary == "last" else values)
        return min(counted, key=lambda value: self.sign * value, default=None)


class Hyperband(Section):
    type: Literal["hyperband"]
    min_iter: PositiveInt | None = None
    max_iter: PositiveInt | None = None
    s: PositiveInt | None = None
    eta: int = Field(3, ge=2)

    @model_validator(mode="after")
    def _check(self) -> "Hyperband":
        if bool(self.min_iter) == bool(self.max_iter) or bool(self.max_iter) != bool(self.s):
            raise ValueError("give either `min_iter`, or `max_iter` and `s`.")
        if not self.first_rung:
            raise BadKey("s", "the first rung, max_iter / eta^s, would come before the first value. Lower it.")
        return self

    @property
    def first_rung(self) -> int:
        return self.min_iter or (self.max_iter or 0) // self.eta ** (self.s or 0)


class SweepFile(Section):
    recipe: str
    method: Literal["grid", "random", "bayes"]
    metric: Objective
    parameters: dict[str, Any] = Field(min_length=1)
    early_terminate: Hyperband | None = None
    run_cap: int | None = Field(None, gt=0, le=MOST_POINTS)
    name: str = Field(pattern=r"^[^/]+$")
    description: str = ""
    sweep_dir: str | None = None
    storage: str | None = None
    ranks: int = Field(1, gt=0, le=MOST_RANKS)
    seed: Seed = 17
    seeds: list[Seed] = Field(default_factory=list, max_length=_MOST_SEEDS)

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted_keys(cls, given: Any) -> Any:
        for key in (key for key in ("program", "command", "project", "entity") if key in given):
            raise BadKey(key, "this is for a sweep that W&B hosts. Remove it, and name a `recipe`.")
        return given

    @field_validator("seeds", mode="before")
    @classmethod
    def _counted(cls, given: Any) -> Any:
        if type(given) is int and not 0 < given <= _MOST_SEEDS:
            raise ValueError(f"give a number of seeds from 1 to {_MOST_SEEDS}, or a list of them.")
        return list(range(1, given + 1)) if type(given) is int else given

    @model_validator(mode="after")
    def _check(self) -> "SweepFile":
        if self.method != "grid" and not self.run_cap:
            raise BadKey("method", f"a {self.method} search has no end of its own. Add `run_cap`.")
        if len(set(self.seeds)) < len(self.seeds):
            raise BadKey("seeds", "a seed is here twice, and would give the same run. Remove one.")
        if self.seeds and "seed" in self.parameters:
            raise BadKey("seeds", "`seed` is a parameter too. Remove that.")
        if self.sweep_dir and is_url(self.sweep_dir):
            raise BadKey("sweep_dir", "this must be a local folder. Give the URL as the recipe's `save_folder`.")
        return self


@dataclass(frozen=True)
class Sweep:
    file: SweepFile
    place: Place
    space: Space
    recipe: Path
    overrides: Sequence[str]  # of the recipe, in every trial

    @classmethod
    def read(cls, path: str | Path, overrides: Sequence[str] = (), **options: Any) -> "Sweep":
        """`options` replace the file's keys, unless they are None."""
        file, place, recipe = read_study(Path(path), SweepFile, options)
        return cls(file, place, Space.read(file.parameters, place / "parameters"), recipe, overrides)

    @property
    def folder(self) -> Path:
        return Path(self.file.sweep_dir or f"sweeps/{self.file.name}").expanduser()

    @cached_property
    def grid(self) -> list[Settings]:
        """The points of a grid search, or none for the other methods."""
        if self.file.method != "grid":
            return []
        grid = list(itertools.islice(self.space.grid(), self.file.run_cap or _LARGEST_GRID + 1))
        if len(grid) > _LARGEST_GRID and not self.file.run_cap:
            raise (self.place / "method").error(f"the grid has over {_LARGEST_GRID:,} points. Choose random or bayes.")
        return grid

    @property
    def size(self) -> int:
        return len(self.grid) or self.file.run_cap or 0

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number}"

    def run_folder(self, number: int, seed: int | None = None) -> Path:
        """The folder of a trial's run under one of the `seeds`. Without those, it is the trial's own."""
        return self.trial_folder(number) if seed is None else self.trial_folder(number) / f"seed-{seed}"

    def trial_overrides(self, number: int, settings: Settings, seed: int | None = None) -> list[str]:
        settings = settings | {"autoresume": True, "save_overwrite": False} | ({} if seed is None else {"seed": seed})
        return self._placed(
            settings, str(number) if seed is None else f"{number}-{seed}", self.run_folder(number, seed)
        )

    def standalone_recipe(self, settings: Settings) -> dict[str, Any]:
        """A whole recipe with these settings, for a run outside the sweep."""
        return merged_recipe(self.recipe, self._placed(settings, "best", "runs/${run_name}"))

    def _placed(self, settings: Settings, label: str, run_dir: str | Path) -> list[str]:
        overrides = [*self.overrides, *as_overrides(settings)]
        return [*overrides, *own_places(self.recipe, overrides, f"{self.file.name}-{label}", run_dir)]


def own_places(path: str | Path, overrides: Sequence[str], run_name: str, run_dir: str | Path) -> list[str]:
    """Further overrides, so that one of many runs of a recipe shares no folder with the others."""
    places = {"run_name": run_name, "run_dir": str(run_dir)}
    recipe = load_recipe(path, [*overrides, *as_overrides(places)])
    for key in ("save_folder", "export_folder"):
        if (folder := getattr(recipe, key)) and not Store(folder).is_in(Store(recipe.run_dir)):
            places[key] = f"{folder.rstrip('/')}/${{run_name}}"
    return as_overrides(places)


def agent_overrides(path: str | Path, overrides: Sequence[str]) -> list[str]:
    """Overrides that give a trial of `wandb agent` its own folders, and W&B. Not run against the hosted service."""
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if not (sweep and run):
        return []
    recipe = load_recipe(path, overrides)
    places = own_places(path, overrides, f"{recipe.run_name}-{run}", Path(f"{Path(recipe.run_dir)}-{sweep}", run))
    return places if "wandb" in recipe.loggers else [*places, "loggers.wandb={}"]
