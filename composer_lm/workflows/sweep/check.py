"""Refusing a sweep that a trial would refuse. That takes torch, so it has a process of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from composer_lm.distributed.world import World
from composer_lm.recipe.loading import as_overrides, load_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.studies.process import ForkServer
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.space import Settings
from composer_lm.training.job import Job
from composer_lm.workflows.own_process import in_own_process
from composer_lm.workflows.plan import plan
from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.secrets import without_secrets

_ALWAYS_LOGGED = ("train/loss", "throughput/tokens_per_sec")


def check_apart(sweep: Sweep, server: ForkServer | None = None) -> None:
    """Report at once what needs no torch, and then check the rest in another process."""
    check_recipes(sweep)
    (server.call if server else in_own_process)(partial(check_components, sweep))


def check_recipes(sweep: Sweep) -> None:
    for settings in _probes(sweep):
        with _blaming(sweep, settings):
            recipe = load_recipe(sweep.recipe, [*sweep.overrides, *as_overrides(settings)])
            for key in (key for key in ("fast_dev_run", "resume_from", "debugger_port") if getattr(recipe, key)):
                raise recipe.place(key).error("a sweep's trials cannot use this. Remove it.")
        _refuse_test_metric(sweep, recipe)


def check_components(sweep: Sweep) -> None:
    ranks = sweep.file.ranks
    for settings in _probes(sweep):
        with _blaming(sweep, settings):
            overrides = sweep.trial_overrides(0, settings)
            job = Job.prepare(load_recipe(sweep.recipe, overrides), World(size=ranks, local_size=ranks))
            plan(sweep.recipe, overrides, world_size=ranks)
        _check_objective(sweep, job)


def _probes(sweep: Sweep) -> list[Settings]:
    return sweep.grid or sweep.space.corners()


@contextmanager
def _blaming(sweep: Sweep, settings: Settings) -> Iterator[None]:
    """Point an error at the sweep's file. Its settings are overrides, which would blame the command line."""
    try:
        yield
    except InputError as error:
        message = str(error).removeprefix("command line: ")
        blamed = f"{message.partition(':')[0]}."
        keys = [key for key in settings if blamed.startswith(f"{key}.") or key.startswith(blamed)]
        place = sweep.space.places[keys[0]].origin if keys else sweep.place.origin
        point = " ".join(as_overrides(without_secrets(settings)))
        raise InputError(f"{place}: {message} (In the trial with {point}.)") from None


def _refuse_test_metric(sweep: Sweep, recipe: Recipe) -> None:
    labels = {"test", recipe.test_loader and recipe.test_loader.prefix}
    for loader in recipe.eval_loader:
        if "test" in (loader.dataset.split, *(stream.split for stream in loader.dataset.streams.values())):
            labels.add(loader.prefix)
    if sweep.file.metric.name.rpartition("/")[0] in labels:
        raise (sweep.place / "metric.name").error(
            "settings that are chosen on the test split make its score worthless. Choose a validation metric."
        )


def _check_objective(sweep: Sweep, job: Job) -> None:
    from composer_lm.training.components import build_components

    objective, place, components = sweep.file.metric, sweep.place / "metric", build_components(job)
    evaluated = components.metrics
    known = [*evaluated, *_ALWAYS_LOGGED]
    if objective.name not in known and not job.recipe.code_paths:  # a user's callback may log anything
        raise (place / "name").error(f"the recipe logs no such metric. {did_you_mean(objective.name, known)}")
    is_gain = evaluated.directions.get(objective.name) == "max" or objective.name.startswith("throughput/")
    if is_gain and "goal" not in objective.model_fields_set:
        raise place.error(f"{objective.name} would be minimized. Add `goal: maximize`.")
    evaluator = components.evaluators.get(objective.name.rpartition("/")[0])
    if sweep.file.early_terminate and evaluator and not (evaluator.interval or job.recipe.eval_interval):
        raise (sweep.place / "early_terminate").error(
            "a trial that is evaluated only at its end cannot be pruned. Set the recipe's eval_interval."
        )
