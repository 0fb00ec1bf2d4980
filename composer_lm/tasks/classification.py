"""A classifier as Composer trains it, and its metrics, all from the confusion matrix of a whole split."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score, MulticlassPrecision, MulticlassRecall

from composer_lm.data.collation import Sequences
from composer_lm.data.labelled import TextsWithLabels
from composer_lm.data.shards import Shards
from composer_lm.recipe.metric_names import Mode
from composer_lm.tasks.metrics import Ratio
from composer_lm.tasks.task import Tables, Task

_SCORES = {"precision": MulticlassPrecision, "recall": MulticlassRecall, "f1": MulticlassF1Score}
_AVERAGED = {f"{score}_{average}": (score, average) for score in _SCORES for average in ("micro", "macro", "weighted")}
CLASS_DIRECTIONS: dict[str, Mode] = {"loss": "min", "accuracy": "max", **dict.fromkeys(_AVERAGED, "max")}
_PAIRS_SHOWN = 15


class Classifier(Task):
    """Predict the label of each text."""

    directions = CLASS_DIRECTIONS

    def __init__(self, network: Any, tokenizer: Any, label_counts: dict[str, float] | None = None) -> None:
        super().__init__(network, tokenizer)
        self.class_weights = _class_weights(network.options.class_weights, network.labels, label_counts or {})

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        return TextsWithLabels(shards, seq_len, labels)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        logits, smoothing = self._logits(batch), self.network.options.label_smoothing
        losses = F.cross_entropy(logits, batch["targets"], reduction="none", label_smoothing=smoothing)
        if self.class_weights is not None:  # torch's own would smooth every row towards the rarest class
            self.class_weights = self.class_weights.to(logits.device)
            losses = losses * self.class_weights[batch["targets"].clamp(min=0)]
        if self.keeps_row_losses:
            self.row_losses = losses.detach()
        return losses.sum() / batch["real"].sum().clamp(min=1)

    def eval_forward(self, batch: dict[str, Tensor], outputs: Any = None) -> dict[str, Tensor]:
        logits, true = self._logits(batch)[batch["real"]], batch["targets"][batch["real"]]
        self.reshard()
        nll = F.cross_entropy(logits, true, reduction="sum")
        return {"nll": nll, "scored": batch["real"].sum(), "true": true, "predicted": logits.argmax(1)}

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else class_metrics(len(self.network.labels))

    def tables(self, metrics: dict[str, Any]) -> Tables:
        return class_tables(metrics["accuracy"], self.network.labels)

    def _logits(self, batch: dict[str, Tensor]) -> Tensor:
        return self.network(*(batch[key] for key in ("input_ids", "lengths", "first_lengths") if key in batch)).float()


def _class_weights(given: Any, labels: list[str], counts: dict[str, float]) -> Tensor | None:
    """`balanced` is scikit-learn's: the rows, over the classes times the class's rows."""
    if given == "balanced":
        present = {label: count for label, count in counts.items() if count}
        given = {label: sum(present.values()) / (len(present) * count) for label, count in present.items()}
    return torch.tensor([given.get(label, 1.0) for label in labels], dtype=torch.float32) if given else None


class ClassScore(Metric):
    confusions: Tensor  # by true class, then by predicted one

    def __init__(self, classes: int, score: str, average: str) -> None:
        super().__init__()
        self.score, self.average = score, average
        self.add_state("confusions", torch.zeros(classes, classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, tallies: dict[str, Tensor]) -> None:
        pairs = tallies["true"], tallies["predicted"]
        self.confusions.index_put_(pairs, torch.ones_like(tallies["true"]), accumulate=True)

    def compute(self) -> Tensor:
        confusions = self.confusions.cpu()
        if self.average == "micro":  # with one label a row, all three scores are the accuracy
            return confusions.trace().double() / confusions.sum().clamp(min=1)
        support = confusions.sum(1)
        # As in scikit-learn, a class counts if it is true or predicted at least once.
        weights = (support if self.average == "weighted" else support + confusions.sum(0) > 0).double()
        return (_by_class(confusions, self.score) * weights).sum() / weights.sum().clamp(min=1)


def _by_class(confusions: Tensor, score: str) -> Tensor:
    """Each class's score, or 0 if it is undefined. In float64, like the scores that a resumed run has saved."""
    true, predicted = confusions.nonzero().repeat_interleave(confusions[confusions > 0], dim=0).T
    metric = _SCORES[score](len(confusions), average=None, sync_on_compute=False).set_dtype(torch.float64)
    metric.update(predicted, true)
    return metric.compute()


def class_metrics(classes: int) -> dict[str, Metric]:
    averaged = {name: ClassScore(classes, *kind) for name, kind in _AVERAGED.items()}
    return {"loss": Ratio("nll", "scored"), "accuracy": ClassScore(classes, "recall", "micro"), **averaged}


def class_tables(metric: ClassScore, labels: list[str]) -> Tables:
    """Each class's scores, the worst first, and the most confused pairs."""
    with metric.sync_context():
        confusions = metric.confusions.to("cpu", copy=True)
    scores = [_by_class(confusions, score).tolist() for score in _SCORES]
    classes = sorted(map(list, zip(labels, *scores, confusions.sum(1).tolist(), strict=True)), key=lambda row: row[3])
    counts, places = confusions.fill_diagonal_(0).flatten().sort(descending=True, stable=True)
    worst = zip(counts[:_PAIRS_SHOWN].tolist(), places[:_PAIRS_SHOWN].tolist(), strict=True)
    pairs = [[*(labels[n] for n in divmod(place, len(labels))), int(count)] for count, place in worst if count]
    return {"most confused": (["true", "predicted", "rows"], pairs), "classes": (["label", *_SCORES, "rows"], classes)}
