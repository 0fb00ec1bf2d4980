"""A recipe's components, built and checked. `train`, `plan`, `bench` and `sweep` all check a recipe through this."""

from dataclasses import dataclass
from typing import Any

import torch
from composer import Algorithm, Callback

from composer_lm.algorithms.averaging import build_algorithm
from composer_lm.callbacks.monitor import BestSteps, Metrics
from composer_lm.checkpoints.record import Record
from composer_lm.evals.evaluator import Evaluator
from composer_lm.models.network import Trainable
from composer_lm.optim.groups import parameter_groups
from composer_lm.optim.parametrisation import SCALABLE, scale_settings, split_by_part
from composer_lm.optim.schedules import Annealed, Scheduler, build_schedule
from composer_lm.recipe.foundry.translation import FROM_FOUNDRY
from composer_lm.training.data_checks import warn_of_the_data
from composer_lm.training.evaluation import best_steps, build_evaluators, check_stoppers, metrics_of
from composer_lm.training.job import Job


@dataclass(frozen=True)
class Components:
    scheduler: Scheduler
    algorithms: list[Algorithm]
    evaluators: dict[str, Evaluator]
    metrics: Metrics
    callbacks: list[Callback]
    best: BestSteps

    @property
    def kept_step(self) -> int | None:
        """The last step before the learning rate anneals. It is evaluated and kept, as a longer run starts there."""
        return self.scheduler.anneal_from if isinstance(self.scheduler, Annealed) else None


def build_components(job: Job, device: str = "cpu") -> Components:
    """Build the components that need no model and write no file, and check the options of the others."""
    recipe, clock = job.recipe, job.clock
    warn_of_the_data(job)
    job.task.arguments(clock, network=None, tokenizer=None, teacher=None, settings=None, label_counts=None)
    evaluators = build_evaluators(job, device)
    metrics = metrics_of(evaluators)
    scheduler = build_schedule(recipe.component("scheduler"), clock, bool(recipe.variables.get(FROM_FOUNDRY)))
    algorithms = [build_algorithm(component, clock) for component in recipe.components("algorithms")]
    callbacks = [component.build(clock, metrics=metrics) for component in recipe.components("callbacks")]
    check_stoppers(job, callbacks, evaluators)
    for component in recipe.components("loggers"):
        component.arguments(clock, run_dir=job.folder.path)
    recipe.component("optimizer").arguments(clock, params=[], model=None)
    return Components(scheduler, algorithms, evaluators, metrics, callbacks, best_steps(job, metrics))


def build_optimizer(job: Job, model: Any, resumed: Record | None = None) -> Any:
    as_begun = {"stacked_matrices": resumed.muon_has_stacks} if resumed else {}
    component, groups, network = job.recipe.component("optimizer"), _groups(job, model), model.network
    if not (ratios := getattr(network, "size_ratios", None)):
        return component.build(job.clock, params=groups, model=model, **as_begun)
    if component.name not in SCALABLE:
        raise (component.place / "name").error(
            f"its settings cannot be scaled to model.base_width or base_layers. Choose from: {', '.join(SCALABLE)}."
        )
    optimizer = component.build(job.clock, params=split_by_part(groups, network), model=model, **as_begun)
    scale_settings(optimizer, ratios)
    return optimizer


def check_job(job: Job) -> tuple[Components, Trainable]:
    """Refuse what `train` would refuse of the components, without training. The network is on the meta device."""
    components = build_components(job)
    with torch.device("meta"):
        network = job.recipe.component("model").build(job.clock, **job.model_options).build()
    model = torch.nn.ModuleDict({"network": network})  # a task would need the tokenizer, which may not exist yet
    (_groups if job.recipe.optimizer["name"] == "paged_adamw" else build_optimizer)(job, model)  # that one needs a GPU
    return components, network


def _groups(job: Job, model: torch.nn.Module) -> list[dict[str, Any]]:
    grouping = job.recipe.grouping
    with job.recipe.place("optimizer.param_groups").blamed_for(ValueError):
        return parameter_groups(model, grouping.param_groups, grouping.decay_embeddings)
