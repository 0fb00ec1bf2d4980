"""`sweep`: search for a recipe's best settings, one trial after another, continuing from where the search was."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from composer_lm.checkpoints.run_folder import REPORT
from composer_lm.distributed.signals import Preempted, StopRequest, listening
from composer_lm.distributed.world import World
from composer_lm.recipe.loading import as_overrides, load_recipe
from composer_lm.report.noise import with_interval
from composer_lm.studies.process import OUTPUT, Curve, ForkServer, Runner
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.results import BEST, best_of, check_results_are_ours, ranked_table, write_results
from composer_lm.studies.sweeps.space import Settings
from composer_lm.studies.sweeps.study import Result, Study
from composer_lm.training.job import Job
from composer_lm.workflows.sweep.check import check_apart
from data_tools.common.errors import Failure, InputError, import_extra
from data_tools.common.secrets import without_secrets

if TYPE_CHECKING:
    from optuna import Trial

log = logging.getLogger(__name__)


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
    with closing(ForkServer()) as server:
        check_apart(defined, server)
        study, runner = Study(defined), Runner(defined.recipe, defined.file.ranks, server, StopRequest())
        with listening(runner.request):
            for trial, settings in study.trials():
                log.info(f"Trial {trial.number} runs with {' '.join(as_overrides(without_secrets(settings)))}")
                log.info(f"Trial {trial.number} {_run_trial(study, trial, settings, runner)}")
                write_results(defined, study.ranking())
                if runner.request.is_made:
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


def _run_trial(study: Study, trial: "Trial", settings: Settings, runner: Runner) -> str:
    """Run a trial under each seed, record in the study how it ends, and return that in words."""
    defined, objective, values = study.sweep, study.sweep.file.metric, list[float]()

    def fail(cause: str) -> str:
        study.fail(trial, cause)
        return f"failed: {cause}"

    seeds: Sequence[int | None] = defined.file.seeds
    for seed in seeds or [None]:
        try:  # the check saw the bounds of each range, but not this point between them
            overrides = defined.trial_overrides(trial.number, settings, seed)
            last_step = Job.prepare(load_recipe(defined.recipe, overrides), World()).last_step
        except InputError as error:
            return fail(str(error))
        folder = defined.run_folder(trial.number, seed)
        with closing(Curve(folder, objective.name)) as curve:
            # The first seed decides on pruning, so that a hopeless trial costs only a part of one run.
            watch = _Watch(None if values else study, trial, curve, last_step)
            cause = runner.finish(f"trial {trial.number}", overrides, folder, watch.is_pruned)
            if watch.pruned_at:
                return f"was pruned at step {watch.pruned_at}."
            watch.is_pruned(is_running=False)
        if cause:
            return f"{fail(cause)} (see {folder / OUTPUT})"
        if (value := objective.of(curve.values)) is None:
            return fail(f"it logged no finite {objective.name}.")
        values.append(value)
    study.finish(trial, statistics.fmean(values), values)
    return f"finished with {objective.name} {with_interval(values, '.6g')}."


@dataclass
class _Watch:
    """Reads a run's values as they are logged, and reports them to the study, if it is given one."""

    study: Study | None
    trial: "Trial"
    curve: Curve
    last_step: int
    reported: int = 0
    pruned_at: int | None = None

    def is_pruned(self, is_running: bool = True) -> bool:
        self.curve.read_on()
        while self.study and self.reported < len(self.curve.values) and not self.pruned_at:
            step, value = self.curve.steps[self.reported], self.curve.values[self.reported]
            self.reported += 1
            if self.study.report(self.trial, self.reported, value, may_prune=is_running and step < self.last_step):
                self.pruned_at = step
        return self.pruned_at is not None
