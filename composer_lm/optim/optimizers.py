"""The optimizers that a recipe can name, except those that are long enough for a module of their own."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated, Any

import torch
from composer.optim import DecoupledAdamW, DecoupledSGDW
from pydantic import Field, NonNegativeFloat, PositiveFloat

from composer_lm.distributed.wrappers import local

Groups = list[dict[str, Any]]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Betas = tuple[Momentum, Momentum]
Eps = PositiveFloat
Decay = NonNegativeFloat


def adamw(
    params: Groups, lr: NonNegativeFloat = 6e-4, betas: Betas = (0.9, 0.95), eps: Eps = 1e-8, weight_decay: Decay = 0.1
) -> torch.optim.Optimizer:
    """torch's fused AdamW. Each step shrinks the weights by `lr` × `weight_decay`."""
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, fused=True)


def decoupled_adamw(
    params: Groups, lr: PositiveFloat = 6e-4, betas: Betas = (0.9, 0.95), eps: Eps = 1e-8, weight_decay: Decay = 1e-5
) -> torch.optim.Optimizer:
    """Composer's AdamW. Each step shrinks the weights by `weight_decay` × the schedule's factor."""
    check_decoupled(weight_decay, lr)
    return DecoupledAdamW(params, lr, betas, eps, weight_decay)


def paged_adamw(
    params: Groups, lr: NonNegativeFloat = 6e-4, betas: Betas = (0.9, 0.95), eps: Eps = 1e-8, weight_decay: Decay = 0.1
) -> torch.optim.Optimizer:
    """`adamw` whose fp32 moments move to the host's memory when the GPU's runs short. Never run on a GPU."""
    if not torch.cuda.is_available():
        raise ValueError("paged_adamw pages a GPU's memory, and torch finds no GPU. Set optimizer.name=adamw.")
    if not find_spec("bitsandbytes"):
        raise ValueError("paged_adamw needs bitsandbytes. In the composer-lm folder, run: pip install '.[paged]'")
    from composer_lm.optim.paged import PagedAdamW

    return PagedAdamW(params, lr, betas, eps, weight_decay)


def sgd(
    params: Groups, lr: NonNegativeFloat, momentum: Momentum = 0.0, weight_decay: Decay = 0.0, nesterov: bool = False
) -> torch.optim.Optimizer:
    """torch's SGD."""
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


def decoupled_sgdw(
    params: Groups, lr: PositiveFloat, momentum: Momentum = 0.0, weight_decay: Decay = 0.0, nesterov: bool = False
) -> torch.optim.Optimizer:
    """Composer's SGD, with weight decay as in `decoupled_adamw`."""
    check_decoupled(weight_decay, lr)
    return DecoupledSGDW(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


def check_decoupled(weight_decay: float, lr: float) -> None:
    if weight_decay >= 0.01:
        raise ValueError(
            f"this optimizer does not multiply weight_decay by the learning rate, so {weight_decay} would shrink the "
            f"weights by {weight_decay:.0%} each step. For the usual meaning, set it to {weight_decay * lr:.3g}."
        )


# Chen et al. 2023. It moves each weight by the sign of its momentum.
class Lion(torch.optim.Optimizer):
    """Lion. It wants about a tenth of AdamW's learning rate. Each step shrinks the weights by `lr` × `weight_decay`."""

    def __init__(
        self, params: Groups, lr: NonNegativeFloat = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: Decay = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                lr, (beta1, beta2) = group["lr"], group["betas"]
                for parameter in (p for p in group["params"] if p.grad is not None):
                    slots = self.state[parameter]
                    if "exp_avg" not in slots:
                        slots["exp_avg"] = torch.zeros_like(parameter)
                    weight, gradient, momentum = map(local, (parameter, parameter.grad, slots["exp_avg"]))
                    weight.mul_(1 - lr * group["weight_decay"])
                    weight.add_(momentum.lerp(gradient, 1 - beta1).sign_(), alpha=-lr)
                    momentum.lerp_(gradient, 1 - beta2)
        return loss


def decoupled_lionw(
    params: Groups, lr: PositiveFloat = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: Decay = 0.0
) -> Lion:
    """Lion, with weight decay as in `decoupled_adamw`."""
    check_decoupled(weight_decay, lr)
    optimizer = Lion(params, lr, betas, weight_decay)
    for group in optimizer.param_groups:
        group["weight_decay"] /= group["lr"] or 1
    return optimizer
