"""The checkpoint that a user means by a run folder, a checkpoint's path or a W&B run."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from composer_lm.checkpoints import artifacts
from composer_lm.checkpoints.record import FILENAME, Damaged
from composer_lm.checkpoints.run_folder import RunFolder
from composer_lm.checkpoints.store import Checkpoint, CheckpointStore, step_of
from data_tools.common.errors import InputError
from data_tools.common.old_names import renamed_arguments
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


@contextmanager
def open_checkpoint(location: str, which: str | None = None) -> Iterator[Checkpoint]:
    """Find a checkpoint, verify it, and have it on the local disk until the context ends."""
    folder = locate(location, which)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            checkpoint = Checkpoint.fetch(folder, Path(scratch))
        except Damaged as damage:
            raise InputError(f"The checkpoint {folder} is damaged: {damage}. Choose another step.") from None
        log.info(f"Using {folder}")
        yield checkpoint


def locate(location: str, which: str | None) -> Store:
    """The folder of the checkpoint that a run folder, a folder of them, a checkpoint, its file or a W&B run names."""
    if which not in (None, "best", "last") and not str(which).isdigit():
        raise InputError(f"'{which}' names no checkpoint. Give best, last or a step's number.")
    if location.startswith(artifacts.PREFIX):
        return artifacts.locate_artifact(location, which)
    store = Store(location.removesuffix("/state.pt").removesuffix(f"/{FILENAME}"))
    if FILENAME in store.files():
        if which:
            raise InputError(f"{location} is one checkpoint, so there is no '{which}' to choose. Name its run folder.")
        return store
    checkpoints, names = _of_run(store)
    return checkpoints.store / choose(checkpoints, names, which)


def locate_all(location: str) -> list[str]:
    """Each of a run's checkpoints, one for a step, the oldest first."""
    if location.startswith(artifacts.PREFIX) or FILENAME in Store(location).files():
        raise InputError(f"{location} is one checkpoint, so there is no 'all' to choose. Name its run folder.")
    checkpoints, names = _of_run(Store(location))
    folders = (checkpoints.store / name for name in {step_of(name): name for name in names}.values())
    return [folder.url if folder.is_remote else str(folder.path.absolute()) for folder in folders]


def _of_run(store: Store) -> tuple[CheckpointStore, list[str]]:
    places = [store, store / "checkpoints"]
    if not store.is_remote and store.path.is_dir() and (saved_to := RunFolder(store.path).checkpoints()):
        places = [saved_to]
    for checkpoints in map(CheckpointStore, places):
        if names := checkpoints.complete():
            return checkpoints, names
    raise InputError(f"There is no complete checkpoint in {places[0]}. Name a run folder, or one of its checkpoints.")


@renamed_arguments(shelf="checkpoints")
def choose(checkpoints: CheckpointStore, names: list[str], which: str | None) -> str:
    """The name among a store's complete checkpoints that `which` stands for."""
    by_step = {step_of(name): name for name in names}
    if which == "last":
        return names[-1]
    if which in (None, "best"):
        try:
            step = next(iter(checkpoints.record(names[-1]).best_steps), None)
        except Damaged:
            return names[-1]  # fetching it will report the damage
    else:
        step = int(str(which))
    if step is not None and step in by_step:
        return by_step[step]
    if which is None:
        return names[-1]
    wanted = f"step {step}" if step is not None else "a best step, as the run kept none"
    raise InputError(f"{checkpoints.store} has no checkpoint of {wanted}. Choose from: {', '.join(map(str, by_step))}.")
