"""A trained model, from a run folder, one of its checkpoints, or in Hugging Face's format."""

from dataclasses import dataclass
from typing import Any

from composer_lm.checkpoints.locating import open_checkpoint
from composer_lm.checkpoints.record import MERGED, Record
from composer_lm.models.loading.hf_format import is_hf_format, load_hf_format
from composer_lm.models.loading.own_format import rebuild
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Trained:
    network: Any
    tokenizer: Any
    record: Record | None = None  # this and the recipe are there only if the model is from a run
    recipe: dict[str, Any] | None = None
    task_state: dict[str, Any] | None = None

    @property
    def labels(self) -> list[str] | None:
        """The classes, if the model is a classifier."""
        return getattr(self.network, "labels", None)


def load_model(
    location: str, which: str | None = None, *, base: str | None = None, trust_remote_code: bool = False
) -> Trained:
    """A run, a checkpoint, a Hugging Face model, or a saved adapter on its own base or on `base`.

    `which` is `best`, `last` or a step. By default it is the best checkpoint if that was kept, else the last.
    """
    if is_hf_format(location):
        if which:
            raise InputError(f"{location} is not a run, so there is no '{which}' to choose. Leave --which out.")
        return Trained(*load_hf_format(location, base, trust_remote_code))
    if base:
        raise InputError(f"{location} is not a saved adapter, so it takes no --base. Make one with `export --adapter`.")
    with open_checkpoint(location, which) as checkpoint:
        from composer_lm.checkpoints.state_io import read_task_state, read_weights

        recipe = checkpoint.read_recipe()
        is_merged = MERGED in checkpoint.record.files
        weights = {name.removeprefix("network."): w for name, w in read_weights(checkpoint.path).items()}
        network = rebuild(recipe["model"], checkpoint.path, weights, location, trust_remote_code)
        task_state = read_task_state(checkpoint.path) if recipe.get("task") and not is_merged else None
        tokenizer = load_tokenizer(str(checkpoint.path / "tokenizer"))
        return Trained(network, tokenizer, checkpoint.record, recipe, task_state)
