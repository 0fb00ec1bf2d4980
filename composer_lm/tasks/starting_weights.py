"""The weights that a run began with, as a reference that needs no second model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from composer_lm.distributed.wrappers import local

_SLOT = "starting_weights"


class StartingWeights:
    """A copy of each weight that trains, so under LoRA only of the adapter.

    The copies are slots of the optimizer's state, so they are sharded, saved and restored with it. A weight without
    one has not been changed yet.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        saved = {p: optimizer.state[p][_SLOT] for p in parameters if _SLOT in optimizer.state.get(p, ())}
        self.were_saved = bool(saved)
        self.copies = {p: saved[p] if p in saved else p.detach().clone() for p in parameters}
        optimizer.register_step_post_hook(self._keep)

    def _keep(self, *_: Any) -> None:
        """Only after a weight's first step, as torch's optimizers set up their own state only while there is none."""
        for parameter, copy in self.copies.items():
            if parameter.grad is not None:
                self.optimizer.state[parameter][_SLOT] = copy

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Under FSDP, reshard the model before this context and at its end."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, copy in self.copies.items():
            held = local(parameter).clone()
            local(parameter).copy_(local(copy))
            local(copy).copy_(held)
        torch.clear_autocast_cache()  # which holds casts of the other weights
