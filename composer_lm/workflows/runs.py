"""`runs`: a table of runs, with those that differ only in their seed as one row."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from composer_lm.checkpoints.run_folder import is_run
from composer_lm.report.comparison import Comparison
from composer_lm.report.groups import labelled
from composer_lm.report.history import History
from data_tools.common.errors import InputError
from data_tools.common.storage import is_url

log = logging.getLogger(__name__)


def compare(folders: Sequence[str], metrics: Sequence[str] = (), mode: str | None = None) -> Comparison:
    """The first of the `metrics` ranks the runs, in the direction `mode`."""
    comparison = Comparison.of(labelled(find_runs(folders)), metrics, mode)
    for note in comparison.notes():
        log.warning(note)
    return comparison


def find_runs(folders: Sequence[str]) -> list[History]:
    """The runs in and below these folders, each once, without their curves."""
    found: dict[Path, Path] = {}
    for location in folders:
        if is_url(location):
            raise InputError(f"{location} is a URL, and run folders are local. Copy it here, and name the copy.")
        inside = []
        for folder, below, _ in os.walk(Path(location).expanduser()):
            below[:] = [] if is_run(Path(folder)) else sorted(below)
            inside += [Path(folder)] if is_run(Path(folder)) else []
            inside += [link for name in below if (link := Path(folder, name)).is_symlink() and is_run(link)]
        if not inside:
            raise InputError(f"There is no run in {location}. Name a recipe's `run_dir`, or a folder above it.")
        found |= {folder.resolve(): folder for folder in inside}
    return [History.read(folder, with_curves=False) for folder in found.values()]
