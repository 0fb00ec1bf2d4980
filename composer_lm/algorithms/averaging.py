"""Averaged weights. Eval and export use the average, and training continues from the live weights.

Composer's own EMA and SWA neither shard nor resume exactly. Here the average is part of each parameter's optimizer
state, so it is sharded, saved and loaded with the rest of that. It is fp32, as bf16 would round its updates away.
"""

from typing import Annotated, Any

import torch
from composer import Algorithm, Event, Logger, State
from pydantic import Field

from composer_lm.algorithms.skip_step import skipped_in_a_row
from composer_lm.checkpoints.state_io import AVERAGE
from composer_lm.distributed.wrappers import local
from composer_lm.optim.slots import restore_slots_with
from composer_lm.recipe.components import Component
from composer_lm.recipe.durations import Clock, Period, Steps


class Averaging(Algorithm):
    def __init__(self, start: int, update_interval: int) -> None:
        if update_interval < 1:
            raise ValueError("update_interval is zero. Set it to 1ba or more.")
        self.start = max(start, 1)
        self.update_interval = update_interval
        self.updates = 0
        self.live: dict[torch.Tensor, torch.Tensor] = {}  # the weights, while the average stands in for them

    def weight_of_newest(self) -> float:
        raise NotImplementedError

    def match(self, event: Event, state: State) -> bool:
        if event == Event.BATCH_END:
            since = state.timestamp.batch.value - self.start
            return since >= 0 and since % self.update_interval == 0 and not skipped_in_a_row(state)
        # The swap is undone after each batch, so that a checkpoint taken during an eval holds the live weights.
        return event == Event.INIT or (self.updates > 0 and event in (Event.EVAL_BATCH_START, Event.EVAL_BATCH_END))

    @torch.no_grad()
    def apply(self, event: Event, state: State, logger: Logger) -> None:
        optimizer = state.optimizers[0]
        if event == Event.INIT:
            restore_slots_with(lambda p, _, saved: saved.to(p.device, torch.float32), optimizer, [AVERAGE])
            return
        if event == Event.BATCH_END:
            self.updates += 1
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            slots = optimizer.state[parameter]
            if AVERAGE not in slots:
                if event == Event.BATCH_END and parameter.grad is not None:
                    slots[AVERAGE] = parameter.detach().to(torch.float32, copy=True)
            elif event == Event.BATCH_END:
                local(slots[AVERAGE]).lerp_(local(parameter).float(), self.weight_of_newest())
            elif event == Event.EVAL_BATCH_START:
                self.live[parameter] = local(parameter).clone()
                local(parameter).copy_(local(slots[AVERAGE]))
            else:
                local(parameter).copy_(self.live.pop(parameter))

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]


def build_algorithm(component: Component, clock: Clock) -> Algorithm:
    """Build any algorithm, and refuse an average that would never begin."""
    algorithm = component.build(clock)
    if isinstance(algorithm, Averaging) and algorithm.start > clock.total_steps:
        raise component.place.error(
            f"the average would begin at step {algorithm.start}, and the run has {clock.total_steps}. "
            "Begin it earlier, as in 0.75dur."
        )
    return algorithm


@torch.no_grad()
def adopt_averages(state: State) -> None:
    """Make the average, if there is one, the model's weights for good."""
    for parameter, slots in state.optimizers[0].state.items():
        if AVERAGE in slots:
            local(parameter).copy_(local(slots[AVERAGE]))


def drop_unused_averages(state: State) -> None:
    """After a resume with another algorithm or none, the saved average would go stale, and still be exported."""
    if not any(isinstance(algorithm, Averaging) and algorithm.updates for algorithm in state.algorithms):
        for slots in state.optimizers[0].state.values():
            slots.pop(AVERAGE, None)


class EMA(Averaging):
    """An exponential moving average of the weights.

    Args:
        half_life: how long until a step's share of the average has halved; 1000ba if `smoothing` is not given.
        smoothing: instead, the share that the old average keeps at each update.
        ema_start: when the average begins.
        update_interval: how often it takes in the live weights.
    """

    def __init__(
        self,
        half_life: Period | None = None,
        smoothing: Annotated[float, Field(ge=0, lt=1)] | None = None,
        ema_start: Steps = 0,
        update_interval: Period = 1,
    ) -> None:
        super().__init__(ema_start, update_interval)
        if half_life == 0 or (half_life is not None and smoothing is not None):
            raise ValueError("give either a half_life above zero or a smoothing, not both.")
        self.smoothing = 0.5 ** (update_interval / (half_life or 1000)) if smoothing is None else smoothing

    def weight_of_newest(self) -> float:
        return 1 - self.smoothing


class SWA(Averaging):
    """An equal-weight average of the weights.

    Args:
        swa_start: when the average begins, as in 0.75dur.
        update_interval: how often it takes in the live weights.
    """

    def __init__(self, swa_start: Steps, update_interval: Period = 1) -> None:
        super().__init__(swa_start, update_interval)

    def weight_of_newest(self) -> float:
        return 1 / self.updates
