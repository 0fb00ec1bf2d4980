"""The keys of a recipe that change what a run reads as it goes. The text under each is its reference."""

from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from composer_lm.recipe import limits
from composer_lm.recipe.durations import Duration
from composer_lm.recipe.places import BadKey
from composer_lm.recipe.section import Section


class Phase(Section):
    start: Duration
    """How much training comes before it: with `100ba`, step 101 is its first."""
    streams: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    """New proportions, by the names in `train_loader.dataset.streams`. A stream that is left out keeps its own."""
    global_train_batch_size: Annotated[int, Field(gt=0, le=limits.BATCH_ROWS)] | None = None
    """A new batch size."""
    scale_lr: bool = False
    """Multiply the learning rate by the square root of the new batch size over the old."""

    @model_validator(mode="after")
    def _check(self) -> "Phase":
        if not (self.streams or self.global_train_batch_size):
            raise ValueError("this phase changes nothing. Give it `streams` or a `global_train_batch_size`.")
        if self.scale_lr and not self.global_train_batch_size:
            raise BadKey("scale_lr", "this phase keeps the batch size, so there is nothing to scale by. Remove it.")
        return self


def _as_pairs(given: object) -> object:
    if given is None:
        return []
    if not (isinstance(given, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given)):
        raise ValueError("give a first and a last step for each range, as in [[1200, 1400], [5000, 5000]].")
    return given


def _in_order(ranges: list[list[int]]) -> list[list[int]]:
    for first, last in ranges:
        if not 1 <= first <= last:
            raise ValueError(
                f"[{first}, {last}] is not a range of steps, which count from 1. Give the first, and then the last."
            )
    for earlier, later in pairwise(ranges := sorted(ranges)):
        if earlier[0] == later[0]:
            raise ValueError(f"{earlier} and {later} begin at the same step. Join them into one range.")
    return ranges


StepRanges = Annotated[
    list[list[Annotated[int, Field(le=limits.EPOCH_ROWS)]]], BeforeValidator(_as_pairs), AfterValidator(_in_order)
]
