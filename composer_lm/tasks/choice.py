"""Which task a run or a trained model has. It imports no torch, so that mistakes are reported at once."""

from typing import Any

from composer_lm import registry
from composer_lm.data.source import Source
from composer_lm.recipe.components import Component
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError


def implied_task(labels: list[str] | None, has_teacher: bool = False) -> str:
    """The built-in task for a model. `labels` are its classes, if it is a classifier."""
    return "classification" if labels else "distillation" if has_teacher else "causal_lm"


def choose_task(recipe: Recipe, labels: list[str] | None) -> Component:
    """The recipe's `task`, or else the implied one."""
    if labels and (recipe.distillation or "generate" in recipe.callbacks or "seq_length_warmup" in recipe.algorithms):
        keys = "distillation, generate and seq_length_warmup"
        raise recipe.place("model").error(f"{keys} are not for a classifier. Remove the one that is set.")
    implied = implied_task(labels, recipe.distillation is not None)
    task = recipe.component("task") if recipe.task else Component(registry.tasks, implied, {}, recipe.place("task"))
    if task.is_built_in and task.name != implied:
        raise task.place.error(f"this model and `distillation` call for '{implied}', not '{task.name}'. Remove `task`.")
    if not task.is_built_in and task.takes("teacher") != bool(recipe.distillation):
        fix = "takes no `teacher`. Remove" if recipe.distillation else "needs a teacher. Add"
        raise task.place.error(f"'{task.name}' {fix} the recipe's `distillation` section.")
    return task


def check_data(source: Source, labels: list[str] | None, text_pairs: bool | None = None) -> None:
    """Refuse shards that a model with these classes cannot be trained or scored on."""
    if labels:
        source.check_labels(labels, text_pairs)


def require_task(network: Any, name: str, refusal: str) -> None:
    """Refuse a trained model that is not of the built-in task `name`."""
    if implied_task(getattr(network, "labels", None)) != name:
        raise InputError(refusal)


def task_of(network: Any, tokenizer: Any) -> Any:
    """A trained model in its built-in task, for scoring."""
    return registry.tasks.load(implied_task(getattr(network, "labels", None)))(network, tokenizer)
