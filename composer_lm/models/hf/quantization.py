"""QLoRA's frozen base: the blocks' linear layers in 4-bit NormalFloat, by bitsandbytes' kernels.

bitsandbytes' own layer keeps its scales outside its parameters, where checkpoints and DDP would not find them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from data_tools.common.errors import InputError, import_extra

_BLOCK = 64  # weights that share a scale


def _kernels() -> Any:
    return import_extra("bitsandbytes.functional", "qlora", "model.load_in_4bit")


class Linear4bit(nn.Module):
    """Both parameters are bytes, so that no change of precision touches them."""

    def __init__(self, layer: Any, has_weights: bool) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)  # GPT-2's
        weight = layer.weight.detach().T if self.is_transposed else layer.weight.detach()
        self.out_features, self.in_features = weight.shape
        if has_weights:
            codes, state = _kernels().quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
            scales = state.absmax.float().view(torch.uint8)
        else:
            sizes = -(-weight.numel() // 2), 4 * -(-weight.numel() // _BLOCK)
            codes, scales = (torch.empty(size, dtype=torch.uint8, device=weight.device) for size in sizes)
        self.codes, self.scales = (nn.Parameter(each.flatten(), requires_grad=False) for each in (codes, scales))
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """As the layer had it. DoRA asks for it."""
        return self.unpacked(torch.float32).T if self.is_transposed else self.unpacked(torch.float32)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        shape = torch.Size([self.out_features, self.in_features])
        if self.codes.is_meta or self.codes.stride(0) == 0:  # a stand-in, in a pass without weights
            return torch.zeros((), dtype=dtype).expand(shape)
        flat = torch.Size([1, shape.numel()])  # the CPU's kernel takes no row that ends inside a block
        state = _kernels().QuantState(self.scales.view(torch.float32), flat, None, _BLOCK, "nf4", dtype)
        return _kernels().dequantize_4bit(self.codes.view(-1, 1), state).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        product = _Product.apply(x, self)
        return product if self.bias is None else product + self.bias.to(product.dtype)

    def restored(self) -> nn.Module:
        """An ordinary layer with the same outputs."""
        with torch.device("meta"):
            layer: Any = (
                Conv1D(self.out_features, self.in_features)
                if self.is_transposed
                else nn.Linear(self.in_features, self.out_features)
            )
        layer.weight, layer.bias = nn.Parameter(self.weight.contiguous(), requires_grad=False), self.bias
        return layer


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass. Keeping it would take the memory that 4 bits save."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear4bit) -> Tensor:
        ctx.layer = layer
        return F.linear(x, layer.unpacked(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.layer.unpacked(gradient.dtype), None


def quantize(blocks: nn.Module, has_weights: bool) -> None:
    """Replace each frozen linear layer, in place. Without weights, the new ones are left empty."""
    _kernels()
    layers = [
        name
        for name, layer in blocks.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and not layer.get_parameter("weight").requires_grad
    ]
    if not layers:
        raise InputError("This model's blocks have no frozen linear layer to quantise. Remove model.load_in_4bit.")
    for name in layers:
        blocks.set_submodule(name, Linear4bit(blocks.get_submodule(name), has_weights))


def dequantize(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            model.set_submodule(name, layer.restored())
