"""Which task a run or a trained model has. It imports no torch, so that mistakes are reported at once."""

from typing import Any

from composer_lm import registry
from composer_lm.data.source import Source
from composer_lm.recipe.components import Component
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError

# Each task, the kind of shards that it reads, and what those hold.
POST_TRAINING = {
    "dpo": ("preference", "pairs with `chosen` and `rejected`"),
    "grpo": ("dialogue", "prompts with their reference answers"),
}


def implied_task(labels: list[str] | None, has_teacher: bool = False) -> str:
    """The built-in task for a model. `labels` are its classes, if it is a classifier."""
    return "classification" if labels else "distillation" if has_teacher else "causal_lm"


def choose_task(recipe: Recipe, labels: list[str] | None, kind: str = "text") -> Component:
    """The recipe's `task`, or else the one that the model and this kind of shards imply."""
    if labels and (recipe.distillation or "generate" in recipe.callbacks or "seq_length_warmup" in recipe.algorithms):
        keys = "distillation, generate and seq_length_warmup"
        raise recipe.place("model").error(f"{keys} are not for a classifier. Remove the one that is set.")
    if labels and recipe.icl_tasks:
        raise recipe.place("icl_tasks").error("a classifier predicts no tokens, so it cannot take these. Remove them.")
    implied = implied_task(labels, recipe.distillation is not None)
    suited = [implied, *POST_TRAINING] if implied == "causal_lm" else [implied]
    default = "dpo" if kind == "preference" and "dpo" in suited else implied
    task = recipe.component("task") if recipe.task else Component(registry.tasks, default, {}, recipe.place("task"))
    if task.is_built_in and task.name not in suited:
        raise task.place.error(f"this model and `distillation` call for '{implied}', not '{task.name}'. Remove `task`.")
    if not task.is_built_in and task.takes("teacher") != bool(recipe.distillation):
        fix = "takes no `teacher`. Remove" if recipe.distillation else "needs a teacher. Add"
        raise task.place.error(f"'{task.name}' {fix} the recipe's `distillation` section.")
    if task.name in POST_TRAINING and recipe.compile_config:
        raise recipe.place("compile_config").error(f"every batch of '{task.name}' has another shape. Set it to null.")
    if task.name in POST_TRAINING and "seq_length_warmup" in recipe.algorithms:
        raise recipe.place("algorithms.seq_length_warmup").error(f"'{task.name}' takes whole answers. Remove it.")
    return task


def data_obstacle(task: str, source: Source, seq_len: int) -> str | None:
    """Why a post-training task cannot read these shards with a model that takes `seq_len` tokens."""
    if task not in POST_TRAINING:
        return None
    (kind, content), manifest = POST_TRAINING[task], source.manifest
    if manifest.kind != kind:
        return f"'{task}' needs shards of {content}, and {source.root} holds others. Convert such rows."
    if seq_len < manifest.seq_len:
        return (
            f"'{task}' cannot cut the rows of {source.root} from {manifest.seq_len} tokens to {seq_len}. "
            f"Remove max_seq_len, or convert with --seq-len {seq_len}."
        )
    split = manifest.splits[source.split]
    if task == "grpo" and (cut := split.longer_than_a_row + split.truncated):
        return (
            f"{cut:,} dialogues in {source.origin} are cut, so their answers are not whole. "
            "Convert with --too-long drop, or with a larger --seq-len."
        )
    return None


def check_data(source: Source, network: Any) -> None:
    """Refuse shards whose labels are not a trained classifier's."""
    if labels := getattr(network, "labels", None):
        source.check_labels(labels, getattr(getattr(network, "options", None), "text_pairs", None))


def require_task(network: Any, name: str, refusal: str) -> None:
    """Refuse a trained model that is not of the built-in task `name`."""
    if implied_task(getattr(network, "labels", None)) != name:
        raise InputError(refusal)


def task_of(network: Any, tokenizer: Any) -> Any:
    """A trained model in its built-in task, for scoring."""
    return registry.tasks.load(implied_task(getattr(network, "labels", None)))(network, tokenizer)
