"""Training a student on a frozen teacher's predictions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_lm.models.network import IGNORE, Network
from composer_lm.models.ops.head_loss import logits_loss
from composer_lm.recipe.schema import Distillation
from composer_lm.tasks.causal_lm import CausalLM, ZWeight


class DistillingLM(CausalLM):
    """Learn from a teacher's predictions. The recipe's `distillation` section chooses this task, and holds its options.

    Evaluation scores the student alone. Every rank holds the whole teacher, and no checkpoint holds it.

    Args:
        z_loss: as for `causal_lm`.
    """

    def __init__(
        self, network: Network, tokenizer: Any, teacher: Network, settings: Distillation, z_loss: ZWeight = 0.0
    ) -> None:
        super().__init__(network, tokenizer, z_loss)
        self.teachers = [teacher.eval().requires_grad_(False)]  # in a list, so that it is no part of this module
        self.settings = settings
        self.published: dict[str, Tensor] = {}

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        ids, targets, positions = batch["input_ids"], batch["targets"], batch.get("positions")
        scored, width = targets != IGNORE, len(self.token_bytes)  # either head may have rows beyond the tokenizer's
        with torch.no_grad():
            teacher = self.teachers[0].to(ids.device).logits(ids, positions=positions)[..., :width].float()
        student = self.network.logits(ids, positions=positions).float()
        if self.settings.mode == "hard":
            likeliest = teacher.argmax(-1).flatten()
            teacher_loss = F.cross_entropy(student.flatten(0, 1), likeliest, reduction="none").view_as(ids)
        else:
            temperature = self.settings.temperature or 1.0
            ours, theirs = ((logits / temperature).log_softmax(-1)[..., :width] for logits in (student, teacher))
            teacher_loss = temperature**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        count = scored.sum().clamp(min=1)
        data_loss = logits_loss(student, targets, self.token_losses) / count
        if self.keeps_row_losses and (nll := self.token_losses.nll) is not None:
            self.row_losses = nll.view_as(ids).lerp(teacher_loss.detach() * scored, self.settings.weight).sum(1)
        teacher_loss = (teacher_loss * scored).sum() / count
        terms = {"teacher_loss": teacher_loss, "data_loss": data_loss}
        self.published = {f"distillation/{name}": term.detach() for name, term in terms.items()}
        return self.settings.weight * teacher_loss + (1 - self.settings.weight) * data_loss
