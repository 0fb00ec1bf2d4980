"""A recipe's phases in steps, checked against its data."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from composer_lm.data.interleaving import Shares, shares_of
from composer_lm.data.mixture import Mixture
from composer_lm.data.order import Mix
from composer_lm.recipe.durations import Clock, parse
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import did_you_mean

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """All that holds in a phase, or before the first."""

    after_step: int
    batch_size: int
    shares: Shares
    lr_scale: float = 1.0

    def describe(self, names: list[str]) -> str:
        mixture = f"; {in_percent(dict(zip(names, self.shares, strict=True)))}" if names else ""
        scale = f"; the learning rate × {self.lr_scale:.3g}" if self.lr_scale != 1 else ""
        return f"batches of {self.batch_size:,} rows{mixture}{scale}"


def in_percent(shares: dict[str, Fraction]) -> str:
    return ", ".join(f"{name} {float(100 * share):.4g}%" for name, share in shares.items())


def with_phases(recipe: Recipe, train: Mixture, clock: Clock) -> tuple[Clock, list[Stage]]:
    """The clock with the changes of the batch size, and the stages that the run will reach."""
    stages, proportions = [Stage(0, clock.batch_size, train.shares)], train.proportions
    for number, phase in enumerate(recipe.phases):
        place, before = recipe.place("phases") / number, stages[-1]
        for name, proportion in phase.streams.items():
            if name not in train.names:
                fix = did_you_mean(name, train.names) if train.names else "List the data under its `streams`."
                raise (place / "streams" / name).error(f"train_loader.dataset has no stream '{name}'. {fix}")
            proportions[train.names.index(name)] = proportion
        if not any(proportions):
            raise (place / "streams").error("every proportion would be 0, so there is nothing to read. Raise one.")
        size, step = phase.global_train_batch_size or before.batch_size, _start(recipe, number, clock)
        if size > clock.rows_per_epoch:
            raise (place / "global_train_batch_size").error(
                f"an epoch has {clock.rows_per_epoch} rows, fewer than one batch of {size}. Lower the batch size."
            )
        if step <= before.after_step:
            raise (place / "start").error(
                f"it comes after step {step}, and an earlier phase after step {before.after_step}. "
                "List the phases in order, at least a step apart."
            )
        if step >= clock.total_steps:
            log.warning(f"phases.{number} would begin after step {step:,}, and the run ends before that.")
        scale = math.sqrt(size / before.batch_size) if phase.scale_lr else 1.0
        stages.append(Stage(step, size, shares_of(proportions), before.lr_scale * scale))
        clock = clock.changing_batch_size(step, size) if step < clock.total_steps else clock
    return clock, [stage for stage in stages if stage.after_step < clock.total_steps]


def _start(recipe: Recipe, number: int, clock: Clock) -> int:
    """A phase at 0.9dur begins with an annealing of 0.1dur, though the two round apart.

    So the checkpoint that is kept before the annealing is before the phase too, and a longer run can start there.
    """
    start, anneal = recipe.phases[number].start, str(recipe.scheduler.get("t_anneal"))
    with suppress(ValueError):  # the schedule has no such duration
        (before, unit), (after, other_unit) = parse(start), parse(anneal)
        is_end_known = not any(phase.global_train_batch_size for phase in recipe.phases[number:])
        if unit == other_unit == "dur" and before + after == 1 and is_end_known:
            return clock.total_steps - clock.steps_until(clock.total_steps, anneal)
    return clock.steps(start)


def mixes_of(stages: list[Stage]) -> list[Mix]:
    """The changes of the shares. A phase that keeps them leaves the order as it is."""
    changes = (stage for n, stage in enumerate(stages) if not n or stage.shares != stages[n - 1].shares)
    return [Mix(stage.after_step, stage.shares) for stage in changes]
