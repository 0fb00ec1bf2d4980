"""`sweep`: search for a recipe's best settings, one trial after another, continuing from where the search was."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from composer_lm.checkpoints.run_folder import REPORT, RunFolder
from composer_lm.distributed.signals import Preempted, StopRequest, listening
from composer_lm.distributed.world import World
from composer_lm.recipe.loading import as_overrides, load_recipe
from composer_lm.recipe.secrets import without_secrets
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.process import OUTPUT, Curve, ending, training
from composer_lm.studies.sweeps.results import BEST, best_of, check_results_are_ours, ranked_table, write_results
from composer_lm.studies.sweeps.space import Settings
from composer_lm.studies.sweeps.study import Result, Study
from composer_lm.training.job import Job
from composer_lm.workflows.sweep.check import check_apart
from data_tools.common.errors import Failure, InputError, import_extra

if TYPE_CHECKING:
    from optuna import Trial

log = logging.getLogger(__name__)

_POLL = 0.1  # seconds


def sweep(
    path: str | Path, overrides: Sequence[str] = (), *, ranks: int | None = None, out: str | None = None
) -> list[Result]:
    """Print the trials and return them, the best first. `overrides` change the recipe in all of them."""
    if World.detect().size > 1:
        raise InputError("A sweep starts each trial's ranks itself. Run it without a launcher, and give --ranks.")
    defined = Sweep.read(path, overrides, ranks=ranks, sweep_dir=out)
    import_extra("optuna", "sweep", "A sweep")
    check_results_are_ours(defined)
    log.info("Checking the search space.")
    check_apart(defined)
    study, request = Study(defined), StopRequest()
    with listening(request):
        for trial, settings in study.trials():
            log.info(f"Trial {trial.number} runs with {' '.join(as_overrides(without_secrets(settings)))}")
            log.info(f"Trial {trial.number} {_run_trial(study, trial, settings, request)}")
            write_results(defined, study.ranking())
            if request.is_made:
                raise Preempted(f"stopped after trial {trial.number}. Run the same command to continue.")
    write_results(defined, ranking := study.ranking())
    print(ranked_table(defined, ranking))
    if any(result.status == "running" for result in ranking):
        log.info("Some trials are another process's. Run this again when they end, or where their folders are.")
    elif not best_of(ranking):
        raise Failure(f"No trial finished. {defined.folder / REPORT} says why.")
    if best_of(ranking):
        print(f"\nBest recipe: {defined.folder / BEST}\nReport: {defined.folder / REPORT}")
    return ranking


def _run_trial(study: Study, trial: "Trial", settings: Settings, request: StopRequest) -> str:
    """Run a trial, record in the study how it ends, and return that in words."""
    defined, objective = study.sweep, study.sweep.file.metric
    folder = defined.trial_folder(trial.number)

    def fail(cause: str) -> str:
        study.fail(trial, cause)
        return f"failed: {cause}"

    try:  # the check saw the bounds of each range, but not this point between them
        overrides = defined.trial_overrides(trial.number, settings)
        last_step = Job.prepare(load_recipe(defined.recipe, overrides), World()).last_step
    except InputError as error:
        return fail(str(error))
    with closing(Curve(folder, objective.name)) as curve:
        reported = 0

        def is_pruned(is_running: bool) -> bool:
            nonlocal reported
            curve.read_on()
            while reported < len(curve.values):
                step, value, reported = curve.steps[reported], curve.values[reported], reported + 1
                if study.report(trial, reported, value, may_prune=is_running and step < last_step):
                    return True
            return False

        if RunFolder(folder).read_summary().get("status") not in ("finished", "stopped_early"):
            with training(defined.recipe, overrides, defined.file.ranks, folder) as process:
                while process.poll() is None and not request.is_made:
                    if is_pruned(is_running=True):
                        return f"was pruned at step {curve.steps[reported - 1]}."
                    time.sleep(_POLL)
            status, cause = ending(process.returncode, folder)
            if status and (request.is_made or status == Preempted.exit_status):
                raise Preempted(f"stopped in trial {trial.number}. Run the same command to continue.")
            if status:
                is_pruned(is_running=False)
                return f"{fail(cause)} (see {folder / OUTPUT})"
        is_pruned(is_running=False)
    if (value := objective.of(curve.values)) is None:
        return fail(f"it logged no finite {objective.name}.")
    study.finish(trial, value)
    return f"finished with {objective.name} {value:.6g}."
