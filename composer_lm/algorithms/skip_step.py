"""Passing over a step whose loss or gradient is far out of line."""

import math
from collections import deque
from typing import Annotated, Any

import numpy as np
import torch
from composer import Algorithm, Event, Logger, State, Trainer
from composer.utils import dist
from pydantic import Field, PositiveFloat
from torch import Tensor

from composer_lm import compat
from composer_lm.algorithms.clipping import gradient_norm


class SkipStep(Algorithm):
    """Leave the weights and the optimizer as they are at a step with an outlying loss or gradient norm.

    Args:
        window: how many of the latest steps it compares with. Before half as many, it skips only what is not finite.
        sigma: how many standard deviations above their mean a loss or a norm may be.
    """

    def __init__(self, window: Annotated[int, Field(ge=4, le=100_000)] = 128, sigma: PositiveFloat = 6.0) -> None:
        self.window, self.sigma = window, sigma
        self.recent: dict[str, deque[float]] = {name: deque(maxlen=window) for name in ("losses", "norms")}
        self.in_a_row = 0  # skipped steps, up to the latest

    def match(self, event: Event, state: State) -> bool:
        return False  # no event comes between the step's loss and the optimizer

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        pass

    def watch(self, trainer: Trainer) -> None:
        compat.read_losses_before_the_optimizer(trainer, lambda losses: self._decide(trainer, losses))

    def _decide(self, trainer: Trainer, losses: dict[str, Tensor]) -> dict[str, float]:
        """The step's one wait for its losses brings the norm too. All ranks get the same numbers, and decide alike."""
        state, total = trainer.state, losses["loss/train/total"]
        sums = torch.cat([*losses.values(), gradient_norm(state).on_device.to(total).reshape(1)])
        dist.all_reduce(sums)
        *values, norm = (value / dist.get_world_size() for value in sums.tolist())
        means = dict(zip(losses, values, strict=True))
        loss = means["loss/train/total"]
        # A loss of 0 means that no token was scored. `any` gets a list, so that both windows take their value.
        is_skipped = bool(loss) and any([self._is_outlier(loss, "losses"), self._is_outlier(norm, "norms")])
        self.in_a_row = self.in_a_row + 1 if is_skipped else 0
        if is_skipped:
            state.model.zero_grad()  # an optimizer leaves alone a parameter that has no gradient, and its state
        trainer.logger.log_metrics({"train/skipped": int(is_skipped)})
        return means

    def _is_outlier(self, value: float, kind: str) -> bool:
        """Judge the value, and then note it. So after a lasting rise, training soon continues."""
        if not math.isfinite(value):
            return True
        recent = np.array(self.recent[kind])
        self.recent[kind].append(value)
        return 2 * len(recent) >= self.window and bool(value - recent.mean() > self.sigma * recent.std(ddof=1))

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self.in_a_row} | {name: list(values) for name, values in self.recent.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.in_a_row = state["in_a_row"]
        self.recent = {name: deque(state[name], maxlen=self.window) for name in self.recent}


def skipped_in_a_row(state: State) -> int:
    """How many steps have been skipped, up to the latest. Zero if that one was not."""
    return sum(algorithm.in_a_row for algorithm in state.algorithms if isinstance(algorithm, SkipStep))
