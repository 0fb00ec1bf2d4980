"""Language-model metrics. Each is a ratio of two sums over a whole split, never a mean of means."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric


class Ratio(Metric):
    """`finish(numerator / denominator)`, where each names a value that is summed over all batches and ranks."""

    sums: Tensor

    def __init__(self, numerator: str, denominator: str, finish: Callable[[Tensor], Tensor] = torch.clone) -> None:
        super().__init__()
        self.terms = (numerator, denominator)
        self.finish = finish
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, tallies: dict[str, Tensor]) -> None:
        self.sums += torch.stack([tallies[term].double() for term in self.terms])

    def compute(self) -> Tensor:
        return self.finish(self.sums[0] / self.sums[1])


def language_metrics() -> dict[str, Metric]:
    return {
        "loss": Ratio("nll", "scored"),
        "perplexity": Ratio("nll", "scored", torch.exp),
        "accuracy": Ratio("correct", "scored"),
        "bits_per_byte": Ratio("nll", "bytes", lambda nats: nats / math.log(2)),
        "nll_per_document": Ratio("nll", "documents"),
    }
