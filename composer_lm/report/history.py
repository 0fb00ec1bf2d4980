"""What a run folder holds about its run, whether that has ended well, badly or not yet."""

import json
import os
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import yaml

from composer_lm.checkpoints.run_folder import METRICS, RECIPE, TABLES, RunFolder
from data_tools.common.errors import InputError
from data_tools.common.secrets import without_secrets

# There is one of these for each parameter or block, which would make hundreds of charts.
_PER_MODULE = re.compile(r"l2_norm/\w+/(?!global$)|activations/")
_MOST_SKIPS = 100  # marked on the charts. That of `train/skipped` has them all
_TAIL_BYTES = 1 << 20
AXES = ("step", "tokens", "FLOPs", "minutes")  # the last counts training alone

Points = tuple["array[float]", "array[float]"]  # steps, and their values


@dataclass(frozen=True)
class History:
    folder: Path
    recipe: dict[str, Any]
    summary: dict[str, Any]
    metrics: dict[str, Points]
    tables: dict[str, list[dict[str, Any]]]  # by name, oldest first; each has `step`, `columns` and `rows`

    @classmethod
    def read(cls, folder: Path, with_curves: bool = True) -> "History":
        if not with_curves:
            return cls(folder, _recipe(folder / RECIPE), RunFolder(folder).read_summary(), {}, {})
        tables: dict[str, list[dict[str, Any]]] = {}
        for table in _objects(folder / TABLES, json.loads):  # orjson would refuse a NaN or half a surrogate pair
            if table["name"] != "histograms":
                tables.setdefault(table["name"], []).append(table)
        return cls(folder, _recipe(folder / RECIPE), RunFolder(folder).read_summary(), _metrics(folder), tables)

    @property
    def name(self) -> str:
        return str(self.recipe.get("run_name") or self.folder.resolve().name)

    @property
    def seed(self) -> int | None:
        return self.recipe.get("seed")

    @property
    def status(self) -> str:
        return self.summary.get("status", "not begun").replace("_", " ")

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "stopped early")

    def older_metrics(self) -> set[str]:
        """The metrics in its summary that were not logged at its last step."""
        with suppress(OSError, ValueError), (self.folder / METRICS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            rows = list(map(json.loads, file.read().splitlines()[-2:]))  # the test split has a row of its own
            last = {name for row in rows if row["step"] == self.summary.get("step") for name in row}
            return self.summary.get("metrics", {}).keys() - last
        return set()

    def has_axis(self, axis: str) -> bool:
        return axis == "step" or axis in self._axes

    def at(self, axis: str, steps: Any) -> np.ndarray:
        """Where some steps lie on one of the `AXES`."""
        return np.asarray(steps, float) if axis == "step" else np.interp(steps, *self._axes[axis])

    @cached_property
    def _axes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each axis, steps and their values on it. Other steps are interpolated."""
        axes, summary = {}, self.summary
        steps, tokens = self.metrics.get("time/trained_tokens") or ([summary.get(k, 0)] for k in ("step", "tokens"))
        if tokens[-1]:
            axes["tokens"] = np.append(0, steps), np.append(0, tokens)
        if tokens[-1] and "flops_per_token" in summary:
            axes["FLOPs"] = np.append(0, steps), np.append(0.0, tokens) * summary["flops_per_token"]
        if seconds := self.metrics.get("time/step_sec"):
            every = np.arange(seconds[0][-1] + 1)
            axes["minutes"] = every, np.append(0, np.interp(every[1:], *seconds).cumsum() / 60)
        return axes

    def events(self) -> list[tuple[int, str, str]]:
        """The step, the kind and a description of each resume, phase, skip and rewind so far."""
        summary = self.summary
        events = [(step, "resumed", f"resumed from step {step:,}") for step in summary.get("resumed_from", [])]
        planned = [
            (step + 1, "phase", f"a phase began with step {step + 1:,}") for step in summary.get("phases_after", [])
        ]
        for first, last in summary.get("skipped_batches", []):
            planned.append((first, "batches skipped", f"skipped the batches of steps {first:,} to {last:,}"))
        events += [event for event in planned if event[0] <= summary["step"]]
        for rewind in summary.get("rewinds", []):
            first, last = rewind["skipped"]
            what = f"rewound from a spike at step {rewind['step']:,}, past the batches of steps {first:,} to {last:,}"
            events.append((first, "rewound", what))
        events += [(step, "step skipped", f"skipped step {step:,}") for step in self._skipped_steps[:_MOST_SKIPS]]
        return sorted(events)

    @cached_property
    def _skipped_steps(self) -> list[int]:
        return [int(step) for step in compress(*self.metrics.get("train/skipped", ((), ())))]

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe, by dotted keys."""
        return dict(leaves("", self.recipe))


def _recipe(file: Path) -> dict[str, Any]:
    try:
        recipe = yaml.safe_load(file.read_bytes())
    except FileNotFoundError:
        return {}
    except yaml.YAMLError:
        recipe = None
    if not isinstance(recipe, dict):
        raise InputError(f"{file} is damaged. Delete that file, and the report will do without the settings.")
    return without_secrets(recipe)  # the first release hid less


def _metrics(folder: Path) -> dict[str, Points]:
    """Each metric's points. Null stands for a value that was not finite, and is left out."""
    metrics: dict[str, Points | None] = {"step": None}
    for row in _objects(folder / METRICS, orjson.loads):
        step = row["step"]
        for name, value in row.items():
            if name not in metrics:
                metrics[name] = None if _PER_MODULE.match(name) else (array("d"), array("d"))
            if (points := metrics[name]) and value is not None:
                points[0].append(step)
                points[1].append(value)
    return {name: points for name, points in metrics.items() if points and points[0]}


def _objects(file: Path, parse: Callable[[bytes], Any]) -> Iterator[dict[str, Any]]:
    if not file.exists():
        return
    with file.open("rb") as lines:
        for line in lines:
            try:
                yield parse(line)
            except ValueError:  # a line that is being written, or was when the run was killed
                continue


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_sections = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if not (is_sections or (isinstance(value, dict) and (value or not key))):
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(f"{key}.{name}".lstrip("."), inner)
