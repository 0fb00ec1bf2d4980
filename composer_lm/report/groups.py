"""Which runs are one experiment under several seeds, and what to call each."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from composer_lm.recipe.changes import defaults_of
from composer_lm.recipe.schema import Recipe
from composer_lm.report.history import History, leaves

Runs = dict[str, History]  # by a label of their own

NAMING = ("run_name", "run_dir", "save_folder", "export_folder", "variables")  # these change nothing that a run does
# The seed, and what may differ between machines and changes no result.
_INCIDENTAL = re.compile(
    r"seed$|loggers|device_\w+_size|max_wall_time|dist_timeout|console_log_interval|autoresume"
    r"|save_(interval|milestone_interval|num_checkpoints_to_keep|overwrite)"
)


def labelled(histories: list[History]) -> Runs:
    """The runs by a unique label: their name, or their folder if several share a name."""
    for labels in ([run.name for run in histories], [run.folder.resolve().name for run in histories]):
        if len(set(labels)) == len(histories):
            return dict(zip(labels, histories, strict=True))
    return {str(run.folder): run for run in histories}


def settings_of(run: History) -> dict[str, Any]:
    """A run's settings by dotted key, without names and folders. A key that is newer than the run has its default."""
    recipe = defaults_of(Recipe) | run.recipe if run.recipe else {}
    return dict(leaves("", {key: value for key, value in recipe.items() if key not in NAMING}))


def decisive_settings(run: History) -> dict[str, Any]:
    """The settings that make a run another experiment. A shuffle seed that equals the run's seed is not one."""
    return {
        key: value
        for key, value in settings_of(run).items()
        if not (value is None or _INCIDENTAL.match(key) or (key.endswith(".shuffle_seed") and value == run.seed))
    }


def by_experiment(runs: Mapping[str, History]) -> dict[str, Runs]:
    """The runs in groups that differ only in the seed. A seed's second run is no new evidence, so it stays apart."""
    groups: dict[tuple[str, int], Runs] = {}
    for label, run in runs.items():
        kept = decisive_settings(run)
        key, repeat = json.dumps(kept, sort_keys=True, default=str) if run.seed is not None else label, 0
        while any(other.seed == run.seed for other in groups.get((key, repeat), {}).values()):
            repeat += 1
        groups.setdefault((key, repeat), {})[label] = run
    names = [_name(list(group)) for group in groups.values()]
    are_clear = len(set(names)) == len(names)
    return {name if are_clear else ", ".join(group): group for name, group in zip(names, groups.values(), strict=True)}


def _name(labels: list[str]) -> str:
    if len(labels) == 1:
        return labels[0]
    start = os.path.commonprefix(labels)
    end = os.path.commonprefix([label[len(start) :][::-1] for label in labels])[::-1]
    return f"{start}*{end}" if start or end else ", ".join(labels)
