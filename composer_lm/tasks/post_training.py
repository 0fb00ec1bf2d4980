"""What DPO and GRPO have in common."""

from typing import Any, Self

from torch import Tensor

from composer_lm.models.network import Network
from composer_lm.models.probes import check_attention
from composer_lm.tasks.task import Task


class PostTraining(Task):
    """A task that compares log-probabilities from different passes, so that dropout stays off."""

    check_network = staticmethod(check_attention)

    def __init__(self, network: Network, tokenizer: Any) -> None:
        super().__init__(network.eval(), tokenizer)
        self.terms: dict[str, Tensor] = {}  # the auxiliary losses of the latest pass

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.network.eval()
        return self

    def auxiliary_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        terms, self.terms = self.terms, {}
        return super().auxiliary_losses(batch) | terms
