"""Direct preference optimisation (Rafailov et al. 2023)."""

import logging
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torchmetrics import Metric

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.preferences import Preferences, source_key, unbranched
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.models.network import IGNORE, Network
from composer_lm.models.ops.attention import branching
from composer_lm.models.ops.matmul import faster_products
from composer_lm.models.probes import can_branch
from composer_lm.recipe.metric_names import Mode
from composer_lm.tasks.metrics import Ratio
from composer_lm.tasks.post_training import PostTraining
from composer_lm.tasks.task import Run
from data_tools.common.errors import InputError
from data_tools.output.manifest import Manifest

log = logging.getLogger(__name__)


class DPO(PostTraining):
    """Prefer each pair's chosen answer to its rejected one, more than the model did at the start.

    Args:
        beta: a reward is this times an answer's gain in log-probability. A higher one keeps closer to the start.
        label_smoothing: the share of the pairs that are taken to be labelled the wrong way round.
        sft_weight: the weight of the ordinary loss on the chosen answers' tokens, as an auxiliary term.
    """

    directions: ClassVar[dict[str, Mode]] = {
        "loss": "min",
        "preference_accuracy": "max",
        "reward_margin": "max",
        "reward_chosen": "max",
        "reward_rejected": "min",
    }
    saved_state: dict[str, Any]

    def __init__(
        self,
        network: Network,
        tokenizer: Any,
        beta: PositiveFloat = 0.1,
        label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0,
        sft_weight: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(network, tokenizer)
        self.beta, self.label_smoothing, self.sft_weight = beta, label_smoothing, sft_weight
        # For each split, the starting model's log-probabilities of both answers of each pair.
        self.saved_state = {"reference": {}, "branches": False}

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        return Preferences(shards, shards.mixture.first.manifest.seq_len)

    @classmethod
    def batch_shape(cls, options: dict[str, Any], manifest: Manifest, rows: int, seq_len: int) -> tuple[int, int]:
        return rows, manifest.longest_document or seq_len

    def begin_run(self, run: Run) -> None:
        if not run.step:
            self._score_reference(run)
        for source in (source for data in run.data for source in data.sources):
            if obstacle := self.scoring_obstacle(source):
                raise InputError(f"{obstacle} Give the run the shards that it began with, or start a new run.")
        # A Hugging Face model must keep our attention for activation checkpointing, which runs it again later.
        self.network.isolates_documents |= self.saved_state["branches"]

    def scoring_obstacle(self, source: Source) -> str | None:
        if str(source_key(source)) in self.saved_state["reference"]:
            return None
        return f"The starting model never scored the pairs in {source.origin}, so DPO has no reference for them."

    @torch.no_grad()
    def _score_reference(self, run: Run) -> None:
        self.saved_state["branches"] = not self.ranks.any(not can_branch(self.network, run.device))[0]
        if not self.saved_state["branches"]:
            log.info("This architecture cannot share a prompt between two answers, so it reads each prompt twice.")
        reference, found = self.saved_state["reference"], []
        for data in run.data:
            for source in data.sources:
                reference.setdefault(str(source_key(source)), torch.full((source.rows, 2), torch.nan))
            for batch in run.read(data, "Scoring the pairs with the starting model"):
                with faster_products():
                    columns = batch["source"], batch["row"], self._log_probs(batch)
                is_real = batch["real"].cpu()
                found.append([column.cpu()[is_real] for column in columns])
        self.reshard()
        for sources, rows, scores in self.ranks.each(lambda: list(map(torch.cat, zip(*found, strict=True)))):
            for key, table in reference.items():
                is_its = sources == int(key)
                table[rows[is_its]] = scores[is_its]

    def prepare_batch(self, batch: Batch, run: Run) -> Batch:
        if self.sft_weight:  # its mean is over the tokens of the whole global batch
            counts = int(((batch["targets"] != IGNORE) & ~batch["is_rejected"]).sum()), int(batch["real"].sum())
            tokens, pairs = map(sum, zip(*self.ranks.each(lambda: counts), strict=True))
            batch = batch | {"pairs_per_token": torch.full(batch["real"].shape, pairs / tokens)}
        return self._with_reference(batch)

    def forward(self, batch: Batch) -> Tensor:
        log_probs, pairs = self._log_probs(batch), batch["real"].sum()
        sums = self._sums(batch, log_probs)
        for name in self.directions.keys() - {"loss"}:
            self.tally(name, sums[name], pairs)
        if self.sft_weight:
            nll = -(log_probs[:, 0] * batch["pairs_per_token"]).sum()
            self.terms = {"sft": self.sft_weight * nll / pairs.clamp(min=1)}
        return sums["loss"] / pairs.clamp(min=1)

    def eval_forward(self, batch: Batch, outputs: Any = None) -> dict[str, Tensor]:
        with faster_products():
            log_probs = self._log_probs(batch)
        self.reshard()
        return self._sums(self._with_reference(batch), log_probs) | {"pairs": batch["real"].sum()}

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else {name: Ratio(name, "pairs") for name in self.directions}

    def _log_probs(self, batch: Batch) -> Tensor:
        """For each pair, the summed log-probabilities of its chosen and its rejected answer."""
        if not self.saved_state["branches"]:
            return self.network.log_probs(*unbranched(batch)).sum(1).view(2, -1).T
        with branching():
            by_token = self.network.log_probs(batch["input_ids"], batch["targets"], batch["positions"])
        return torch.stack([by_token.where(batch["is_rejected"] == side, 0).sum(1) for side in (False, True)], 1)

    def _with_reference(self, batch: Batch) -> Batch:
        places = zip(batch["source"].tolist(), batch["row"].tolist(), strict=True)
        scores = torch.stack([self.saved_state["reference"][str(key)][row] for key, row in places])
        scores = scores.to(batch["real"].device).where(batch["real"][:, None], 0)
        return batch | {"reference_chosen": scores[:, 0], "reference_rejected": scores[:, 1]}

    def _sums(self, batch: Batch, log_probs: Tensor) -> dict[str, Tensor]:
        chosen = self.beta * (log_probs[:, 0] - batch["reference_chosen"])
        rejected = self.beta * (log_probs[:, 1] - batch["reference_rejected"])
        margin = chosen - rejected
        values = {
            "loss": -F.logsigmoid(margin).lerp(F.logsigmoid(-margin), self.label_smoothing),
            "preference_accuracy": (margin > 0).float(),
            "reward_margin": margin,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        return {name: (value * batch["real"]).sum() for name, value in values.items()}
