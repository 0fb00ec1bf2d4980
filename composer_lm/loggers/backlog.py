"""Sending each step once to a tracker that cannot delete: which steps it has from an earlier attempt, and which not."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from composer_lm.checkpoints.run_folder import METRICS

# A requeued job may change these, and its steps are still the same.
_WITHOUT_EFFECT = (
    *("variables", "run_dir", "code_paths", "loggers", "console_log_interval", "debugger_port", "dist_timeout"),
    *("max_wall_time", "autoresume", "save_folder", "save_interval", "save_num_checkpoints_to_keep"),
    *("export_folder", "export_which"),
)


class Backlog:
    """A resumed run repeats its steps exactly, unless its recipe has changed. So the service keeps its hash."""

    def __init__(self, run_dir: Path, recipe: dict[str, Any], step: int) -> None:
        counted = {key: value for key, value in recipe.items() if key not in _WITHOUT_EFFECT}
        self.recipe = xxhash.xxh64_hexdigest(json.dumps(counted, sort_keys=True, default=str).encode())
        self._start, self._repeated_until = step, -1
        self._history = run_dir / METRICS
        self._bytes = self._history.stat().st_size if step and self._history.exists() else 0  # the checkpoint's part

    def catch_up(self, last_step: int, recipe: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
        """The service's newest row is of that step and recipe. Returns the later rows that the checkpoint holds."""
        if recipe == self.recipe and last_step > self._start:
            self._repeated_until = last_step
        return self._rows_after(last_step) if self._bytes and last_step < self._start else iter(())

    def forget_repeats(self) -> None:
        self._repeated_until = -1

    def is_repeated(self, step: int) -> bool:
        return step <= self._repeated_until

    def _rows_after(self, last_step: int) -> Iterator[tuple[int, dict[str, Any]]]:
        with self._history.open("rb") as file:
            while file.tell() < self._bytes and (line := file.readline()):
                row = json.loads(line)
                if (step := row.pop("step")) > last_step:
                    yield step, {name: math.nan if value is None else value for name, value in row.items()}
