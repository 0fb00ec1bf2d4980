"""A ladder's file, and the recipe of each of its rungs."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from composer_lm.checkpoints.run_folder import RunFolder
from composer_lm.distributed.launcher import MOST_RANKS
from composer_lm.recipe.durations import Duration, parse
from composer_lm.recipe.loading import as_overrides, merged_recipe
from composer_lm.recipe.places import BadKey, Place
from composer_lm.recipe.section import Options, Section
from composer_lm.studies.files import read_study
from composer_lm.studies.sharing import PER_MACHINE_KEYS
from composer_lm.studies.sweeps.definition import own_places
from data_tools.common.storage import is_url

_MOST_ITEMS = 100  # sizes, and budgets of one size
_RESERVED_KEYS = ("max_duration", "scheduler", "run_name", "run_dir", "autoresume", "save_overwrite")


class Budgets(Section):
    budgets: Annotated[list[Duration], Field(max_length=_MOST_ITEMS)] = Field(default_factory=list)
    tokens_per_parameter: Annotated[list[PositiveFloat], Field(max_length=_MOST_ITEMS)] = Field(default_factory=list)


class LadderFile(Budgets):
    recipe: str
    sizes: dict[str, Options] = Field(min_length=1, max_length=_MOST_ITEMS)
    settings: Options = Field(default_factory=dict)
    warmup: Duration = "20ba"
    cooldown: float = Field(0.2, gt=0, lt=1)
    metric: str = "val/loss"
    name: str = Field(pattern=r"^[^/]+$")
    ladder_dir: str | None = None
    storage: str | None = None
    ranks: int = Field(1, gt=0, le=MOST_RANKS)

    @model_validator(mode="after")
    def _check(self) -> "LadderFile":
        if parse(self.warmup)[1] == "dur":
            raise BadKey("warmup", "all budgets share the warm-up, so it is no fraction of one. Give it in ba or tok.")
        if self.ladder_dir and is_url(self.ladder_dir):
            raise BadKey("ladder_dir", "this must be a local folder. Give the URL as the recipe's `save_folder`.")
        for name in (name for name in self.sizes if not re.fullmatch(r"\w[\w.+-]*", name)):
            raise BadKey("sizes", f"'{name}' will name a folder. Use letters, digits, dots and dashes.")
        return self


@dataclass(frozen=True)
class Rung:
    size: str
    steps: int
    stable_steps: int  # the steps before its cooldown
    parent: "Rung | None"  # the shorter rung from whose last stable step it continues
    data: str = ""  # the fingerprints of its shards

    @property
    def name(self) -> str:
        return f"{self.size}/{self.steps}ba"

    @property
    def own_steps(self) -> int:
        return self.steps - (self.parent.stable_steps if self.parent else 0)


@dataclass(frozen=True)
class Ladder:
    file: LadderFile
    place: Place
    recipe: Path
    overrides: Sequence[str]  # of the recipe, in every rung

    @classmethod
    def read(cls, path: str | Path, overrides: Sequence[str] = (), **options: Any) -> "Ladder":
        """`options` replace the file's keys, unless they are None."""
        file, place, recipe = read_study(Path(path), LadderFile, options)
        ladder = cls(file, place, recipe, overrides)
        for size in file.sizes:
            ladder.budgets_of(size)
            for key in (re.split(r"\.|=|__", override)[0].strip() for override in ladder.overrides_of(size)):
                if key in _RESERVED_KEYS:
                    raise place.error(f"the ladder sets {key} for each rung. Use `budgets`, `warmup` and `cooldown`.")
        return ladder

    @property
    def folder(self) -> Path:
        return Path(self.file.ladder_dir or f"ladders/{self.file.name}").expanduser()

    def budgets_of(self, size: str) -> Budgets:
        """A size's own budgets, or else the ladder's."""
        own = {key: value for key, value in self.file.sizes[size].items() if key in Budgets.model_fields}
        with (place := self.place / "sizes" / size).blamed_for(ValueError):
            budgets = Budgets.model_validate(own) if own else self.file
        if not (budgets.budgets or budgets.tokens_per_parameter):
            raise place.error("it has no budget. Give `budgets`, as in [2Mtok, 4Mtok], or `tokens_per_parameter`.")
        return budgets

    def overrides_of(self, size: str) -> list[str]:
        own = {key: value for key, value in self.file.sizes[size].items() if key not in Budgets.model_fields}
        return [*_dotted(self.file.settings), *self.overrides, *_dotted(own)]

    def rungs(self, size: str, lengths: Sequence[int]) -> list[Rung]:
        """A size's rungs of so many steps, the shortest first."""
        rungs: list[Rung] = []
        for steps in sorted(set(lengths)):
            stable = steps - max(1, round(self.file.cooldown * steps))
            # Of two that share their last stable step, only the first has saved it.
            rungs.append(Rung(size, steps, stable, max(rungs, key=lambda rung: rung.stable_steps, default=None)))
        return rungs

    def rung_folder(self, rung: Rung) -> Path:
        return self.folder / rung.name

    def rung_overrides(self, rung: Rung) -> list[str]:
        stages = {"t_warmup": self.file.warmup, "t_anneal": f"{rung.steps - rung.stable_steps}ba"}
        settings = {"max_duration": f"{rung.steps}ba", "scheduler": {"name": "warmup_stable_decay", **stages}}
        own: Options = {"autoresume": True, "save_overwrite": False}
        if rung.parent:
            # Once it has a checkpoint it needs no parent, and a budget that was added since may have given it another.
            is_begun = RunFolder(self.rung_folder(rung)).read_summary().get("checkpoint")
            own |= {"load_path": None if is_begun else self.rung_folder(rung.parent).absolute()}
            own |= {"load_which": None if is_begun else rung.parent.stable_steps, "load_weights_only": False}
        overrides = [*self.overrides_of(rung.size), *as_overrides(settings | own)]
        run_name = f"{self.file.name}-{rung.size}-{rung.steps}ba"
        return [*overrides, *own_places(self.recipe, overrides, run_name, self.rung_folder(rung))]

    def terms(self, size: str) -> Options:
        """All that must stay as it is for a size's rungs to compare with each other, and with the other sizes'."""
        merged = merged_recipe(self.recipe, self.overrides_of(size))
        recipe = {key: part for key, part in merged.items() if key not in (*PER_MACHINE_KEYS, *_RESERVED_KEYS)}
        terms = {"recipe": recipe, "recipe.variables": recipe.get("variables")}
        return json.loads(json.dumps(terms | self.file.model_dump(include={"warmup", "cooldown"})))


def _dotted(settings: Options, prefix: str = "") -> Iterator[str]:
    """Nested settings as overrides. `model: {d_model: 64}` changes that one key, as it does under `extends`."""
    for key, value in settings.items():
        is_section = isinstance(value, dict) and value
        yield from _dotted(value, f"{prefix}{key}.") if is_section else as_overrides({f"{prefix}{key}": value})
