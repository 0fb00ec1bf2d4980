"""The gradients' norm, and clipping. Composer's own drops the norm, and cannot clip sharded gradients by value."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from composer import Algorithm, Event, Logger, State
from pydantic import PositiveFloat
from torch import Tensor, nn

from composer_lm.distributed.wrappers import gathered, local


class GradientNorm(Algorithm):
    """Logs the norm of each step's gradients, before any clipping. Every run has one."""

    on_device: Tensor
    on_host: Tensor  # the copy is complete once Composer has waited for the step's loss

    def match(self, event: Event, state: State) -> bool:
        return event == Event.AFTER_TRAIN_BATCH

    @torch.no_grad()
    def apply(self, event: Event, state: State, logger: Logger) -> None:
        parameters = [p for group in state.optimizers[0].param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters])
        self.clip(parameters, norm)
        self.on_device = norm = gathered(norm)
        self.on_host = norm.to("cpu", non_blocking=True) if norm.is_cuda else norm
        logger.log_metrics({"grad_norm": self.on_host})

    def clip(self, parameters: list[Any], norm: Tensor) -> None:
        pass


def gradient_norm(state: State) -> GradientNorm:
    return next(algorithm for algorithm in state.algorithms if isinstance(algorithm, GradientNorm))


@dataclass(eq=False)
class GradientClipping(GradientNorm):
    """Clip the gradients before each optimizer step.

    Args:
        clipping_type: `norm` scales all of them down together; `value` clamps each.
        clipping_threshold: the largest norm or value that is left as it is.
    """

    clipping_type: Literal["norm", "value"] = "norm"
    clipping_threshold: PositiveFloat = 1.0

    def clip(self, parameters: list[Any], norm: Tensor) -> None:
        if self.clipping_type == "norm":
            nn.utils.clip_grads_with_norm_(parameters, self.clipping_threshold, norm)
        else:
            for parameter in parameters:
                local(parameter.grad).clamp_(-self.clipping_threshold, self.clipping_threshold)
