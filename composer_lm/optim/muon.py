"""Muon (Jordan et al. 2024) for the blocks' matrices and AdamW for the rest, in one optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.adamw import adamw

from composer_lm.distributed.wrappers import local
from composer_lm.models.network import Role, Trainable, roles_by_shape
from composer_lm.models.ops.matmul import product
from composer_lm.optim.optimizers import Betas, Decay, Eps, Groups, Momentum
from composer_lm.optim.owners import Owners

_STACK_ELEMENTS = 2**26  # how much a rank orthogonalises at once, unless one matrix is larger
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # of a Newton-Schulz step


def muon_matrices(roles: Mapping[nn.Parameter, Role], stacked_matrices: bool) -> set[nn.Parameter]:
    """The parameters that Muon does not leave to AdamW."""
    taken = (Role.MATRIX, Role.STACKED_MATRICES) if stacked_matrices else (Role.MATRIX,)
    return {parameter for parameter, role in roles.items() if role in taken}


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, for each matrix inside a block; AdamW for embeddings, head and vectors.

    Args:
        lr: the learning rate of the matrices.
        momentum: their momentum.
        weight_decay: each step shrinks a weight by its own learning rate × this.
        adamw_lr: the learning rate of the rest. Default: half of `lr`.
        betas: AdamW's betas.
        eps: AdamW's epsilon.
        stacked_matrices: orthogonalise each matrix of a stack, such as a layer's experts. If false, AdamW gets them.
    """

    replicas: ProcessGroup | None = None  # under DDP, the ranks that share the work; sharded weights name their own

    def __init__(
        self,
        params: Groups,
        model: Any,
        lr: NonNegativeFloat = 0.02,
        momentum: Momentum = 0.95,
        weight_decay: Decay = 0.0,
        adamw_lr: NonNegativeFloat | None = None,
        betas: Betas = (0.9, 0.95),
        eps: Eps = 1e-8,
        stacked_matrices: bool = True,
    ) -> None:
        self.stacked_matrices = stacked_matrices
        network = model.network  # outside a run, it need only have `is_block`
        roles = network.parameter_roles() if isinstance(network, Trainable) else roles_by_shape(model, network.is_block)
        hidden = muon_matrices(roles, stacked_matrices)
        groups = [
            {"lr": group_lr, **group, "params": members, "is_muon": is_muon}
            for is_muon, group_lr in ((True, lr), (False, lr / 2 if adamw_lr is None else adamw_lr))
            for group in params
            if (members := [parameter for parameter in group["params"] if (parameter in hidden) == is_muon])
        ]
        # `fused` also makes `load_state_dict` put the step counts on the parameters' device.
        defaults = {"momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps, "fused": True}
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            matrices: dict[Tensor, dict[str, Any]] = {}
            for group in self.param_groups:
                parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
                if group["is_muon"]:
                    matrices |= {parameter: group for parameter in parameters if parameter.ndim == 2}
                    self._step_stacks([parameter for parameter in parameters if parameter.ndim > 2], group)
                else:
                    self._step_adamw(parameters, group)
            if matrices:
                self._step_muon(matrices)
        return loss

    def _step_muon(self, groups: dict[Tensor, dict[str, Any]]) -> None:
        """`groups` has each matrix's settings."""
        owners = Owners.of(next(iter(groups)), self.replicas)
        dtype = _working_dtype(owners.device)
        for matrices in _rounds(list(groups), owners.count):
            directions = [self._nesterov(p, groups[p]["momentum"]).to(owners.device, dtype) for p in matrices]
            updates = owners.apply(_orthogonalised, directions, [p.shape for p in matrices])
            for parameter, update in zip(matrices, updates, strict=True):
                _apply(local(parameter), update, groups[parameter], parameter.shape)

    def _step_stacks(self, stacks: list[Tensor], group: dict[str, Any]) -> None:
        """FSDP cuts a stack between its matrices, so each rank works on those that it holds."""
        for stack in stacks:
            size = max(1, _STACK_ELEMENTS // stack.shape[1:].numel())
            directions = self._nesterov(stack, group["momentum"]).split(size)
            for weights, direction in zip(local(stack).split(size), directions, strict=True):
                if len(direction):
                    _apply(weights, newton_schulz(direction), group, stack.shape)

    def _nesterov(self, parameter: Any, momentum: float) -> Tensor:
        slots = self.state[parameter]
        if "momentum" not in slots:
            slots["momentum"] = torch.zeros_like(parameter)
        gradient = local(parameter.grad)
        return gradient.lerp(local(slots["momentum"]).lerp_(gradient, 1 - momentum), momentum)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, slots in zip(parameters, states, strict=True):
            if "step" not in slots:
                slots["step"] = torch.zeros((), device=parameter.device)
                slots |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        weights, gradients = [local(p) for p in parameters], [local(p.grad) for p in parameters]
        first, second, steps = ([local(slots[name]) for slots in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "fused")}
        options["beta1"], options["beta2"] = group["betas"]
        adamw(weights, gradients, first, second, [], steps, amsgrad=False, maximize=False, **options)


def _apply(weight: Tensor, update: Tensor, group: dict[str, Any], shape: torch.Size) -> None:
    """`weight` is this rank's part of a matrix, or of a stack, of that `shape`."""
    if group["weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.add_(update.to(weight), alpha=-group["lr"] * max(1, shape[-2] / shape[-1]) ** 0.5)


def _rounds(matrices: list[Tensor], owners: int) -> Iterator[list[Tensor]]:
    """The matrices in rounds, costliest first, so that dealing them out gives the owners about the same work."""
    waiting = sorted(matrices, key=lambda matrix: -matrix.numel() * min(matrix.shape))
    while waiting:
        count = owners * max(1, _STACK_ELEMENTS // max(matrix.numel() for matrix in waiting))
        yield waiting[:count]
        del waiting[:count]


def _orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    results = {shape: iter(newton_schulz(torch.stack(alike))) for shape, alike in by_shape.items()}
    return [next(results[matrix.shape]) for matrix in matrices]


def _working_dtype(device: torch.device) -> torch.dtype:
    is_bf16_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_bf16_fast else torch.float32


def newton_schulz(stack: Tensor) -> Tensor:
    """Five steps that bring each matrix's singular values close to 1, and leave its singular vectors."""
    is_tall = stack.size(1) > stack.size(2)
    x = (stack.mT if is_tall else stack).to(_working_dtype(stack.device)).contiguous()
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    if x.dtype == torch.float32 and x.size(2) >= 2 * x.size(1):
        x = _steps_at_once(_steps_at_once(x, 2), 3)  # all five at once would lose a digit
    else:
        for _ in range(5):
            x = product(_polynomial(product(x, x.mT)), x).add_(x, alpha=_LINEAR)
    return (x.mT if is_tall else x).to(stack.dtype)


def _polynomial(gram: Tensor) -> Tensor:
    return product(gram, gram).mul_(_QUINTIC).add_(gram, alpha=_CUBIC)


def _steps_at_once(x: Tensor, steps: int) -> Tensor:
    """Each step multiplies `x` by a polynomial of its Gram matrix, which is far smaller. So multiply those first."""
    gram = product(x, x.mT)
    factors: list[Tensor] = []
    for _ in range(steps):
        if factors:
            gram = product(product(factors[-1], gram), factors[-1])
        factors.append(_polynomial(gram))
        factors[-1].diagonal(0, 1, 2).add_(_LINEAR)
    return product(reduce(product, reversed(factors)), x)
