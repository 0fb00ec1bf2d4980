"""Noticing a loss spike. `training/rewinding.py` takes the run back."""

import copy
import logging
import math
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from composer import Callback, Logger, State
from composer.core import Precision
from pydantic import Field, PositiveFloat, PositiveInt

from composer_lm.algorithms.clipping import gradient_norm
from composer_lm.algorithms.skip_step import skipped_in_a_row
from composer_lm.callbacks.divergence import Diverged
from composer_lm.recipe.durations import Period

log = logging.getLogger(__name__)


class Rewind(Callback):
    """After a loss spike, or a loss or gradient that is not finite, go back and continue with other batches.

    Args:
        back: how many steps are undone, up to and including the spike's.
        skip: how many batches are passed over, from the first of those steps on.
        max_rewinds: the run stops at the spike after this many.
        window: how many of the latest losses it compares with. It begins once it has a quarter of them.
        sigma: a spike exceeds their median by this many times their noise from step to step.
        min_rise: a spike also exceeds their median by at least this share of it.
    """

    def __init__(
        self,
        back: Period = 100,
        skip: Period = 200,
        max_rewinds: PositiveInt = 3,
        window: Annotated[int, Field(ge=12, le=100_000)] = 64,
        sigma: PositiveFloat = 6.0,
        min_rise: Annotated[float, Field(ge=0)] = 0.2,
    ) -> None:
        if not (back and skip):
            raise ValueError("`back` or `skip` is zero, so the run would meet the same spike again. Give 1ba or more.")
        if skip < back:
            log.warning(f"rewind skips fewer batches than it goes back, so it undoes only the last {skip} steps.")
        self.back, self.skip, self.max_rewinds = min(back, skip), skip, max_rewinds
        self.window, self.sigma, self.min_rise = window, sigma, min_rise
        self.losses: deque[float] = deque(maxlen=window)
        self.new_data_after: Collection[int] = ()  # steps after which the loss may rightly be at another level
        self.initial_states: list[tuple[Any, dict[str, Any]]] = []  # of the callbacks and algorithms that have any

    def init(self, state: State, logger: Logger) -> None:
        for part in (*state.callbacks, *state.algorithms):
            with suppress(AttributeError):  # a callback may have no state to give before the run starts
                if initial := copy.deepcopy(part.state_dict()):
                    self.initial_states.append((part, initial))

    def batch_end(self, state: State, logger: Logger) -> None:
        step, loss = state.timestamp.batch.value, state.total_loss_dict["loss/train/total"]
        if step - 1 in self.new_data_after:
            self.losses.clear()
        if skipped_in_a_row(state) or not loss or not math.isfinite(loss):  # `FiniteLoss` has judged that
            return
        if not math.isfinite(norm := float(gradient_norm(state).on_host)) and state.precision != Precision.AMP_FP16:
            raise Diverged(f"The gradient norm is {norm}", step)
        if 4 * len(self.losses) >= self.window:
            # The differences measure the noise alone, where the deviation would count the loss's fall as noise too.
            level, noise = np.median(self.losses), np.diff(self.losses).std(ddof=1) / math.sqrt(2)
            if loss - level > max(self.sigma * noise, self.min_rise * abs(level)):
                raise Diverged(f"The loss jumped from about {level:.3g} to {loss:.3g}", step)
        self.losses.append(loss)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self.losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = deque(state["losses"], maxlen=self.window)
