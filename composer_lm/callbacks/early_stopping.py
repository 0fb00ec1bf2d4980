"""Ending a run that has stopped improving, or is good enough."""

import logging
from typing import Any

from composer import Callback, Logger, State
from pydantic import NonNegativeFloat, PositiveInt

from composer_lm.callbacks.monitor import Metrics, Monitor
from composer_lm.recipe.metric_names import Mode

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stop when a metric has not improved for some evaluations in a row.

    Args:
        monitor: the metric, as it is named in metrics.jsonl.
        patience: how many evaluations without improvement end the run.
        min_delta: an improvement must be larger than this.
        mode: `min` or `max`. Default: the metric's own direction.
        reset_patience: forget the evaluations without improvement. It acts once, when it is set or its number changed.
    """

    def __init__(
        self,
        metrics: Metrics,
        monitor: str = "val/loss",
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        mode: Mode | None = None,
        reset_patience: bool | PositiveInt = False,
    ) -> None:
        self.monitor = Monitor.of(monitor, mode, metrics)
        self.patience = patience
        self.min_delta = min_delta
        self.best: float | None = None
        self.misses = 0
        self.reset = reset_patience

    def eval_after_all(self, state: State, logger: Logger) -> None:
        if not self.monitor.is_new(state):
            return
        value = self.monitor.value(state)
        if self.monitor.improves(value, self.best, self.min_delta):
            self.best, self.misses = value, 0
            return
        self.misses += 1
        if self.misses >= self.patience and state.timestamp < state.max_duration:
            log.info(f"Stopping early: {self.monitor.metric} has not improved in {self.misses} evaluations.")
            state.stop_training()

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.monitor.key, "best": self.best, "misses": self.misses, "reset": self.reset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["key"] == self.monitor.key:
            self.best, self.misses = state["best"], state["misses"]
        if self.reset and self.reset != state["reset"]:
            self.misses = 0


class ThresholdStopper(Callback):
    """Stop as soon as a metric is better than a threshold.

    Args:
        threshold: the value to get past.
        monitor: the metric, as it is named in metrics.jsonl.
        mode: `min` or `max`. Default: the metric's own direction.
    """

    def __init__(self, metrics: Metrics, threshold: float, monitor: str = "val/loss", mode: Mode | None = None) -> None:
        self.monitor = Monitor.of(monitor, mode, metrics)
        self.threshold = threshold

    def eval_after_all(self, state: State, logger: Logger) -> None:
        is_past = self.monitor.is_new(state) and self.monitor.improves(self.monitor.value(state), self.threshold)
        if is_past and state.timestamp < state.max_duration:
            log.info(f"Stopping early: {self.monitor.metric} is past {self.threshold}.")
            state.stop_training()
