"""`train`: run a recipe to its end, resuming from its newest good checkpoint."""

import gc
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from composer_lm.checkpoints.save_folder import check_save_folder
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.distributed.platforms import sagemaker
from composer_lm.distributed.world import join_world, keep_freed_memory
from composer_lm.models.loading.trained import load_model
from composer_lm.recipe.durations import parse
from composer_lm.recipe.loading import as_overrides, load_recipe, merged_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.studies.sweeps.definition import agent_overrides
from composer_lm.training.debugging import as_trial_if_asked, wait_for_debugger
from composer_lm.training.job import Job
from composer_lm.workflows.export import refuse_if_an_input, write_export
from composer_lm.workflows.export_folder import ExportFolder
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


def fit(recipe: str | Path, overrides: Sequence[str] | Mapping[str, Any] = ()) -> dict[str, Any]:
    """Train from a recipe file. Returns the run's summary, or raises `Preempted`.

    The overrides are `key=value` strings, or values by dotted key. A call with an earlier `run_dir` resumes that run.
    """
    started, world = time.monotonic(), join_world()
    overrides = as_overrides(overrides) if isinstance(overrides, Mapping) else list(overrides)
    if sagemaker.is_here():
        overrides = _on_sagemaker(recipe, overrides)
    overrides += agent_overrides(recipe, overrides)
    with as_trial_if_asked(load_recipe(recipe, overrides), world) as loaded:
        if loaded.debugger_port and world.local_rank == 0:
            wait_for_debugger(loaded.debugger_port)
        return _fit(Job.prepare(loaded, world), started)


def _on_sagemaker(path: str | Path, overrides: list[str]) -> list[str]:
    """Add SageMaker's channels and folders. They come first, so that the user's own overrides win."""
    overrides = [*as_overrides(sagemaker.channel_variables(merged_recipe(path, overrides))), *overrides]
    recipe = load_recipe(path, overrides)
    return [*as_overrides(sagemaker.folders(recipe.run_dir, recipe.save_folder, recipe.export_folder)), *overrides]


def _fit(job: Job, started: float) -> dict[str, Any]:
    wall_time = job.recipe.max_wall_time
    if job.world.rank == 0:
        job.folder.check(job.code)
    with job.folder.lock() if job.world.rank == 0 else nullcontext():
        if job.recipe.save_folder and job.world.rank == 0:
            check_save_folder(Store(job.recipe.save_folder), job.folder, job.recipe.run_name, job.recipe.save_overwrite)
        if job.world.rank == 0:
            _check_export_folder(job.recipe)
        keep_freed_memory()
        # Imported only now, so that a mistake in the recipe or the data is reported without waiting for torch.
        with _without_collection():
            from composer_lm.training.lifecycle import run

        summary = run(job, deadline=started + float(parse(wall_time)[0]) if wall_time else math.inf)
        if job.world.rank == 0:
            _export(job.recipe)
        return summary


def _check_export_folder(recipe: Recipe) -> None:
    """Refuse now what the export would refuse after training."""
    for key, default in (("export_which", "auto"), ("export_dtype", "fp32")):
        if getattr(recipe, key) != default and not recipe.export_folder:  # not the schema's, as SageMaker's comes later
            raise recipe.place(key).error("nothing is exported. Set export_folder too.")
    if not (recipe.export_folder and recipe.save_folder):
        return
    folder, saved, place = Store(recipe.export_folder), Store(recipe.save_folder), recipe.place("export_folder")
    if any((other / "file").is_in(folder) for other in (saved, Store(recipe.run_dir))):
        raise place.error(f"the model needs a folder of its own. Give one such as {folder / 'model'}.")
    models = [recipe.model.get(key) for key in ("pretrained_model_name_or_path", "pretrained_lora_id_or_path")]
    with place.blamed_for(InputError):
        refuse_if_an_input(folder, [*models, recipe.distillation.teacher if recipe.distillation else None])
        _replaceable(recipe, folder, saved)
    folder.check_writable()


def _replaceable(recipe: Recipe, destination: Store, checkpoints: Store) -> ExportFolder:
    folder = ExportFolder(destination)
    folder.check()
    if not folder.holds_an_export or recipe.save_overwrite:
        return folder
    if not (folder.is_from(checkpoints, recipe.run_name) and CheckpointStore(checkpoints).complete()):
        raise InputError(f"{destination} holds a model that this run did not export. Remove it, or choose another.")
    return folder


def _export(recipe: Recipe) -> None:
    """Export from a checkpoint, so that it needs no other rank, and the same command can do it again."""
    if not (recipe.export_folder and recipe.save_folder):
        return
    checkpoints = Store(recipe.save_folder)
    with recipe.place("export_folder").blamed_for(InputError):  # it may have changed while the run trained
        folder = _replaceable(recipe, Store(recipe.export_folder), checkpoints)
    trained = load_model(
        checkpoints.url if checkpoints.is_remote else str(checkpoints.path.absolute()),  # never a name on the hub
        None if recipe.export_which == "auto" else recipe.export_which,
        trust_remote_code=bool(recipe.model.get("trust_remote_code")),
    )
    scratch = Store(recipe.run_dir).path / ".export-staging"
    kind = write_export(trained, folder, checkpoints, scratch=scratch, dtype=recipe.export_dtype)
    log.info(f"Exported a {kind} to {recipe.export_folder}.")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Importing Composer makes millions of objects that live for good, and searching them for cycles takes a second."""
    is_first = "composer" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()
