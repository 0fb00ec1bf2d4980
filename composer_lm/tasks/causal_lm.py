"""A causal language model as Composer trains it."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torchmetrics import Metric

from composer_lm.data.collation import Sequences
from composer_lm.data.labelled import LabelsToTexts
from composer_lm.data.shards import Shards
from composer_lm.models.network import IGNORE, Network, Scores, TokenLosses
from composer_lm.models.probes import check_attention
from composer_lm.recipe.metric_names import LANGUAGE_DIRECTIONS
from composer_lm.tasks.metrics import language_metrics
from composer_lm.tasks.task import Task
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import token_byte_lengths

ZWeight = Annotated[float, Field(ge=0, le=0.01)]


class CausalLM(Task):
    """Predict each next token. On labelled shards, write the text that follows a label.

    Args:
        z_loss: the weight of the mean squared logsumexp of the logits, which keeps them from drifting; as in 1e-5.
    """

    directions = LANGUAGE_DIRECTIONS
    check_network = staticmethod(check_attention)

    def __init__(self, network: Network, tokenizer: Any, z_loss: ZWeight = 0.0) -> None:
        super().__init__(network, tokenizer)
        network.token_losses = self.token_losses = TokenLosses(z_loss)
        self.token_bytes = torch.from_numpy(token_byte_lengths(tokenizer))

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        if shards.mixture.first.manifest.kind == "labelled":
            return LabelsToTexts(shards, seq_len, tokenizer)
        return super().sequences(shards, seq_len, isolate=isolate, labels=labels, tokenizer=tokenizer)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        scored = (batch["targets"] != IGNORE).sum()
        by_token = self.token_losses
        by_token.nll = by_token.z_loss = None
        loss = self._score(batch).nll / scored.clamp(min=1)
        if self.keeps_row_losses and by_token.nll is not None:
            self.row_losses = by_token.nll.view(len(batch["targets"]), -1).sum(1)
        return loss

    def auxiliary_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        terms, total = super().auxiliary_losses(batch), self.token_losses.z_loss
        if not self.token_losses.z_weight:
            return terms
        if total is None:
            raise InputError("This model has no z-loss. Remove task.z_loss, or give `head_loss` its `token_losses`.")
        return terms | {"z_loss": total / (batch["targets"] != IGNORE).sum().clamp(min=1)}

    def eval_forward(self, batch: dict[str, Tensor], outputs: Any = None) -> dict[str, Tensor]:
        targets = batch["targets"]
        scores = self._score(batch)
        self.reshard()
        scored = targets != IGNORE
        self.token_bytes = self.token_bytes.to(targets.device)
        text_bytes = batch.get("bytes", self.token_bytes[targets.clamp(min=0)] * scored).sum()
        counts = {"scored": scored.sum(), "bytes": text_bytes, "documents": batch["documents"].sum()}
        return scores._asdict() | counts

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else language_metrics()  # training metrics would cost a second forward pass

    def _score(self, batch: dict[str, Tensor]) -> Scores:
        return self.network(*(batch[key] for key in ("input_ids", "targets", "positions") if key in batch))
