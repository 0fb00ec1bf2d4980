"""Finding a ladder's rungs, and refusing what any of them would refuse."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from composer_lm.distributed.world import World
from composer_lm.recipe.loading import as_overrides, load_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.studies.ladders.definition import Ladder, Rung
from composer_lm.training.job import Job
from data_tools.common.errors import InputError, did_you_mean


def check_recipes(ladder: Ladder) -> None:
    """Check each size's recipe, as far as that needs no torch."""
    for size in ladder.file.sizes:
        with _blaming(ladder, size):
            recipe = _recipe(ladder, size)
            for key in (key for key in ("fast_dev_run", "resume_from", "debugger_port") if getattr(recipe, key)):
                raise recipe.place(key).error("a ladder's rungs cannot use this. Remove it.")
            if not recipe.save_folder:
                raise recipe.place("save_folder").error("the budgets branch from checkpoints. Give a folder.")
            for name in recipe.callbacks.keys() & {"early_stopping", "threshold_stopper"}:
                raise recipe.place(f"callbacks.{name}").error("every rung must use its whole budget. Remove it.")
            if "seq_length_warmup" in recipe.algorithms:
                raise recipe.place("algorithms.seq_length_warmup").error(
                    "it lasts a fraction of the run, and all budgets share their first steps. Remove it."
                )
            for key, part in recipe.model_dump(mode="json", include={"phases", "algorithms", "model"}).items():
                if re.search(r'\d ?dur"', json.dumps(part)):
                    raise recipe.place(key).error("all budgets share their first steps. Replace `dur` by ba or tok.")


def plan_rungs(ladder: Ladder) -> tuple[list[Rung], list[str]]:
    """Every rung, checked, and what the user should be warned of."""
    from composer_lm.models.network import weights_in
    from composer_lm.training.components import check_job
    from composer_lm.training.data_checks import unfair_samples

    rungs, warnings = list[Rung](), list[str]()
    world = World(size=ladder.file.ranks, local_size=ladder.file.ranks)
    for size in ladder.file.sizes:
        with _blaming(ladder, size):
            job = Job.prepare(_recipe(ladder, size), world)
            components, network = check_job(job)
            parameters = sum(weights_in(*named) for named in network.named_parameters())
            wanted = ladder.budgets_of(size)
            budgets = [*wanted.budgets, *(f"{math.ceil(n * parameters)}tok" for n in wanted.tokens_per_parameter)]
            own = ladder.rungs(size, [Job.prepare(_recipe(ladder, size, each), world).last_step for each in budgets])
            if (warmup := job.clock.steps(ladder.file.warmup)) > own[0].stable_steps:
                raise InputError(
                    f"the cooldown of its shortest budget begins after step {own[0].stable_steps}, and the warm-up "
                    f"takes {warmup}. Shorten `warmup`, or raise the budget."
                )
            shortest = Job.prepare(load_recipe(ladder.recipe, ladder.rung_overrides(own[0])), world)
            check_job(shortest)
        metric, known = ladder.file.metric, components.metrics
        if metric not in known:
            advice = did_you_mean(metric, known) if known else "Add an eval_loader."
            raise (ladder.place / "metric").error(f"no evaluation gives '{metric}'. {advice}")
        if known.directions[metric] == "max":
            raise (ladder.place / "metric").error("the law is for a loss, and this rises. Give one such as val/loss.")
        warnings += unfair_samples(shortest)
        if "rewind" in job.recipe.callbacks:
            warnings.append("A rung cannot rewind to before its first step, so it may differ from a run from step 0.")
        if (epochs := job.clock.epochs(own[-1].steps)) > 1:
            warnings.append(
                f"{own[-1].name} takes {epochs:.2f} epochs, and repeated text teaches less than the law says."
            )
        data = " ".join(each.fingerprint for each in (job.train, *(data for _, data in job.evals)))
        rungs += [replace(rung, data=data) for rung in own]
    is_tuned = any("optimizer" in key for own in ladder.file.sizes.values() for key in own)
    if len(ladder.file.sizes) > 1 and not (is_tuned or network.size_ratios):
        warnings.append("The sizes share one learning rate. Set model.base_width, or give each size its own.")
    return rungs, list(dict.fromkeys(warnings))


def _recipe(ladder: Ladder, size: str, budget: str = "1000000000ba") -> Recipe:
    unscheduled = {"max_duration": budget, "scheduler": {"name": "constant"}}
    return load_recipe(ladder.recipe, [*ladder.overrides_of(size), *as_overrides(unscheduled)])


@contextmanager
def _blaming(ladder: Ladder, size: str) -> Iterator[None]:
    """Point an error at the size in the ladder's file. Its settings are overrides, which blame the command line."""
    try:
        yield
    except InputError as error:
        raise (ladder.place / "sizes" / size).error(str(error).removeprefix("command line: ")) from None
