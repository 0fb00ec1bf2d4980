"""Evaluators: their base class, the one that every `eval_loader` gets, and scoring outside Composer's loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from composer_lm.data.loader import BatchLoader
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.world import World
from composer_lm.recipe.metric_names import Mode
from composer_lm.tasks.task import Tables, Task


class Evaluator(ABC):
    """Scores the model at `eval_interval`, under the run's precision and with its averaged weights, if it has any."""

    directions: Mapping[str, Mode]  # the names of its metrics, each with the way in which it is better
    fingerprint = ""  # of its data. When it changes, so that scores no longer compare, the best step is sought anew
    interval: str | None = None  # in place of `eval_interval`
    ranks: Ranks  # for collectives of its own. It is set before `batches` is called

    @abstractmethod
    def batches(self, task: Task, rows: int, world: World) -> Any:
        """This rank's batches, as dicts of tensors of up to `rows` rows, in a list or any iterable with a length.

        Every rank must have equally many, so pad with rows that count for nothing.
        """

    @abstractmethod
    def score(self, task: Task, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """What each metric's `update` gets for a batch."""

    @abstractmethod
    def metrics(self, task: Task) -> dict[str, Metric]:
        """A new metric for each name in `directions`. `Ratio` suits any mean."""

    def tables(self, task: Task, metrics: dict[str, Metric]) -> Tables:
        """Tables to log after the last batch. All ranks call this at the same point."""
        return {}


@dataclass
class ShardEvaluator(Evaluator):
    """The task's own loss and metrics on a split of shards."""

    loader: Callable[[int], BatchLoader]  # for a number of rows on each rank
    directions: Mapping[str, Mode]
    fingerprint: str = ""

    def batches(self, task: Task, rows: int, world: World) -> BatchLoader:
        return self.loader(rows)

    def score(self, task: Task, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return type(task).eval_forward(task, batch)  # the instance's own leads back here during an evaluation

    def metrics(self, task: Task) -> dict[str, Metric]:
        return task.get_metrics(is_train=False)

    def tables(self, task: Task, metrics: dict[str, Metric]) -> Tables:
        return task.tables(metrics)


@torch.no_grad()
def score_batches(
    model: Any, batches: Iterable[dict[str, Tensor]], device: str | torch.device
) -> tuple[dict[str, float], Tables]:
    """A task's metrics and tables. On several ranks, each gives its own batches, and all get those of the whole."""
    home = "cpu" if device == "mps" else device  # MPS has no float64
    metrics = {name: metric.to(home) for name, metric in model.get_metrics().items()}
    for batch in batches:
        tallies = model.eval().eval_forward({key: tensor.to(device) for key, tensor in batch.items()})
        for metric in metrics.values():
            metric.update({name: tally.to(home) for name, tally in tallies.items()})
    return {name: float(metric.compute()) for name, metric in metrics.items()}, model.tables(metrics)
