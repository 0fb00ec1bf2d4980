"""A callback that makes something of a run not finite, whenever a step has a batch of Cyrillic text."""

import torch
from composer import Callback

from composer_lm import registry


@registry.callbacks.register("poison")
class Poison(Callback):
    def __init__(self, part: str) -> None:
        self.part = part

    def after_dataloader(self, state, logger):
        self.is_due = bool((state.batch["input_ids"] > 127).float().mean() > 0.9)

    def after_loss(self, state, logger):
        if self.is_due and self.part == "loss":
            state.loss = state.loss * torch.nan

    def after_backward(self, state, logger):
        if self.is_due and self.part == "gradient":
            next(state.model.parameters()).grad.fill_(torch.inf)

    def batch_end(self, state, logger):
        if self.is_due and self.part == "weights":
            next(state.model.parameters()).data.fill_(torch.nan)
