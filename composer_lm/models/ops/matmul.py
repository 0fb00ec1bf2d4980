"""Matrix products through the faster of torch's two CPU libraries.

torch sends fp32 products to MKL, which does not use AVX-512 on AMD's processors. oneDNN does, and is about twice as
fast there. The choice goes by the processor and not by a timing, so that a resumed run rounds as it did before.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from composer_lm.compat import onednn_linear

_FEWEST_ROWS = 16  # of a product that repays oneDNN's reordering of the weight
_FEWEST_MULTIPLICATIONS = 2**24  # for each matrix of a stack, to repay a call of its own


@cache
def _cpuinfo() -> str:
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.exists() else ""


@cache
def has_native_bf16() -> bool:
    """Whether this CPU has bf16 instructions, as far as Linux says."""
    return "bf16" in _cpuinfo()


@cache
def _prefers_onednn() -> bool:
    is_amd = "AuthenticAMD" in _cpuinfo()
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def uses_onednn(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or not tensor.is_cpu or tensor.dtype != torch.float32:
        return False
    return not torch.is_autocast_enabled("cpu") and _prefers_onednn()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices or stacks of them, outside autograd: computed in `b`'s dtype, and returned in `a`'s."""
    if a.dtype != b.dtype:
        return product(a.to(b.dtype), b).to(a.dtype)
    if not uses_onednn(a) or (a.ndim == 3 and a[0].numel() * b.size(2) < _FEWEST_MULTIPLICATIONS):
        return a @ b
    if a.ndim == 3:
        return torch.stack([product(*pair) for pair in zip(a, b, strict=True)])
    if not a.is_contiguous() and b.numel() < a.numel():  # oneDNN copies a transposed left factor, so take the smaller
        return onednn_linear(b.T, a).T
    return onednn_linear(a, b.T)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, where `total` may be of a wider type."""
    return total.add_(product(a, b)) if uses_onednn(a) or a.dtype != total.dtype else total.addmm_(a, b)


def faster_products() -> AbstractContextManager[Any]:
    """A context, for passes without gradients, in which any model's linear layers use the faster library."""
    return _ThroughOnednn() if _prefers_onednn() else nullcontext()


class _ThroughOnednn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.addmm) and not (kwargs or types) and len(args) > 1:
            # GPT-2's layers call `addmm`.
            x, weight, *bias = args if func is F.linear else (args[1], args[2].T, args[0])
            is_plain = weight.ndim == 2 and all(each is None or each.ndim == 1 for each in bias)
            if is_plain and _repays_onednn(x) and uses_onednn(weight):
                return onednn_linear(x, weight, *bias)
        return func(*args, **kwargs or {})


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self.weight, self.bias) if _repays_onednn(x) else F.linear(x, self.weight, self.bias)


def use_faster_linear_layers(model: nn.Module) -> None:
    """Give a model's plain linear layers the faster library, in the backward pass too."""
    for module in model.modules() if _prefers_onednn() else ():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def _repays_onednn(x: Tensor) -> bool:
    return uses_onednn(x) and x.shape[:-1].numel() >= _FEWEST_ROWS


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = upstream.reshape(-1, len(weight)).contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            product(rows, weight).view(*upstream.shape[:-1], -1) if wants_x else None,
            product(rows.T, x.reshape(len(rows), -1)).contiguous() if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )
