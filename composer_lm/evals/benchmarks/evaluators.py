"""Benchmarks as evaluators of a run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from composer_lm.data.benchmarks.prompts import Benchmark
from composer_lm.distributed.world import World
from composer_lm.evals.benchmarks.scores import MEAN_DIRECTIONS, directions_of, mean_scores
from composer_lm.evals.benchmarks.scoring import Scoring
from composer_lm.evals.evaluator import Evaluator
from composer_lm.recipe.benchmarks import MEAN_LABEL
from composer_lm.tasks.task import Task


class BenchmarkEvaluator(Evaluator):
    """A batch is only the number of a part, as the rows depend on what the model is found to be able to read."""

    scoring: Scoring

    def __init__(self, benchmark: Benchmark, device: str) -> None:
        self.benchmark, self.device = benchmark, device
        self.directions, self.fingerprint = directions_of(benchmark), benchmark.fingerprint

    def batches(self, task: Task, rows: int, world: World) -> list[dict[str, Tensor]]:
        most_tokens = rows * task.network.max_seq_len
        self.scoring = Scoring(self.benchmark, task.network, task.tokenizer, self.ranks, self.device, most_tokens)
        return [{"part": torch.tensor(part)} for part in range(self.scoring.parts)]

    def score(self, task: Task, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        self.scoring.score_part(int(batch["part"]))
        return {}

    def metrics(self, task: Task) -> dict[str, Metric]:
        return {name: _ComputedScore(name, lambda: self.scoring.outcome().scores) for name in self.directions}


class CentredMean(Evaluator):
    """The mean over benchmarks that have just been scored."""

    directions = MEAN_DIRECTIONS

    def __init__(self, benchmarks: Sequence[BenchmarkEvaluator]) -> None:
        self.benchmarks = benchmarks
        self.fingerprint = " ".join(benchmark.fingerprint for benchmark in benchmarks)

    def batches(self, task: Task, rows: int, world: World) -> list[dict[str, Tensor]]:
        return [{}]

    def score(self, task: Task, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {}

    def metrics(self, task: Task) -> dict[str, Metric]:
        return {name: _ComputedScore(name, self._scores) for name in self.directions}

    def _scores(self) -> dict[str, float]:
        return mean_scores([benchmark.scoring.outcome() for benchmark in self.benchmarks])


class _ComputedScore(Metric):
    """One of some scores that are computed together, and already over all ranks."""

    def __init__(self, name: str, scores: Callable[[], dict[str, float]]) -> None:
        super().__init__(sync_on_compute=False)
        self.name, self.scores = name, scores

    def update(self, tallies: Any) -> None:
        return

    def compute(self) -> Tensor:
        return torch.tensor(self.scores()[self.name], dtype=torch.float64)


def benchmark_evaluators(benchmarks: Sequence[Benchmark], device: str, interval: str | None) -> dict[str, Evaluator]:
    """An evaluator for each benchmark, by its label, and last one for their mean."""
    each = [BenchmarkEvaluator(benchmark, device) for benchmark in benchmarks]
    evaluators: dict[str, Evaluator] = {evaluator.benchmark.label: evaluator for evaluator in each}
    if each:
        evaluators[MEAN_LABEL] = CentredMean(each)
    for evaluator in evaluators.values():
        evaluator.interval = interval
    return evaluators
