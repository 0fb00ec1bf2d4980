"""Following one evaluation metric: which way is better, and which steps have scored best so far."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from composer import Callback, Logger, State

from composer_lm.recipe.metric_names import Mode, higher_is_better
from data_tools.common.errors import did_you_mean

log = logging.getLogger(__name__)


class Metrics(dict[str, str]):
    """The name of each metric that a run evaluates -> the fingerprint of its data."""

    directions: Mapping[str, Mode] = MappingProxyType({})


@dataclass(frozen=True)
class Monitor:
    metric: str
    sign: int  # so that a higher `sign * value` is always better
    data: str  # the fingerprint of what is evaluated

    @classmethod
    def of(cls, metric: str, mode: Mode | None, metrics: Metrics) -> "Monitor":
        if metric not in metrics:
            advice = did_you_mean(metric, metrics) if metrics else "Add an eval_loader."
            raise ValueError(f"no evaluation gives the metric '{metric}'. {advice}")
        mode = mode or getattr(metrics, "directions", {}).get(metric)  # a caller may pass a plain dict
        return cls(metric, 1 if (mode == "max" if mode else higher_is_better(metric)) else -1, metrics[metric])

    @property
    def key(self) -> str:
        """Scores can be compared only if they were taken under the same key."""
        return f"{self.metric} {self.sign} {self.data}"

    def value(self, state: State) -> float:
        """The metric's value in the latest evaluation."""
        return float(self._metric(state).compute())

    def is_new(self, state: State) -> bool:
        """Whether the latest evaluation gave the metric. Evaluators may have different intervals."""
        return self._metric(state).update_called

    def _metric(self, state: State) -> Any:
        label, _, name = self.metric.rpartition("/")
        return state.eval_metrics[label][name]

    def improves(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        return math.isfinite(value) and (best is None or self.sign * (value - best) > margin)


class BestSteps(Callback):
    """Ranks the evaluated steps by one metric. The `keep` best of them are saved, and spared by retention."""

    def __init__(self, monitor: Monitor | None, keep: int) -> None:
        self.monitor = monitor
        self.key = monitor and monitor.key
        self.keep = keep
        self.ranking: list[dict[str, Any]] = []

    @property
    def best(self) -> dict[str, Any] | None:
        return self.ranking[0] if self.ranking else None

    @property
    def kept(self) -> list[int]:
        return [entry["step"] for entry in self.ranking[: self.keep]]

    def eval_after_all(self, state: State, logger: Logger) -> None:
        monitor = self.monitor
        if monitor and monitor.is_new(state) and monitor.improves(value := monitor.value(state), None):
            entry = {"step": state.timestamp.batch.value, "value": value, "metric": monitor.metric}
            self.ranking = sorted([*self.ranking, entry], key=lambda e: -monitor.sign * e["value"])[: self.keep or 1]

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.key, "ranking": self.ranking}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.monitor is None or state["key"] == self.key:
            self.key, self.ranking = state["key"], state["ranking"]
        elif state["ranking"]:
            log.info(f"{self.monitor.metric} or its data is new, so the search for the best step starts afresh.")
