"""The head of a Hugging Face model, taken out of its forward pass so that the loss can be computed in chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode


class Head(nn.Module):
    """Stands in for the model's head. A tied weight is not its own, so no parameter has two names in a checkpoint.

    If it `passes_through`, the model gives its hidden states as its logits, and the loss is taken in chunks.
    """

    def __init__(self, head: nn.Linear, embedding: nn.Module, passes_through: bool) -> None:
        super().__init__()
        self.passes_through = passes_through
        self.tied_to = [embedding] if head.weight is embedding.weight else []
        self.own_weight = None if self.tied_to else head.weight
        self.bias = head.bias

    @property
    def weight(self) -> Any:
        """Under this name, as some models ask their head for its dtype."""
        return self.tied_to[0].weight if self.tied_to else self.own_weight

    def project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden if self.passes_through else self.project(hidden)

    def as_linear(self) -> nn.Linear:
        head = nn.Linear(self.weight.size(1), self.weight.size(0), bias=self.bias is not None, device="meta")
        head.weight, head.bias = self.weight, self.bias
        return head


def put_head(model: Any, head: nn.Module) -> None:
    """`set_output_embeddings` does more than that in some models, such as tying a bias."""
    old = model.get_output_embeddings()
    model.set_submodule(next(name for name, module in model.named_modules() if module is old), head)


@torch.no_grad()
def returns_the_heads_output(model: Any) -> bool:
    """Some models scale or cap their logits afterwards. Zeros stand in for any tensors on the meta device."""
    head = model.get_output_embeddings()
    absent = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta}
    with torch.device("cpu"), _SkippingLinearLayers():
        marker = torch.linspace(-200, 200, len(head.weight), dtype=head.weight.dtype).expand(1, 2, -1)
        stand_ins = {name: torch.zeros((), dtype=each.dtype).expand(each.shape) for name, each in absent.items()}
        inputs = {"input_ids": torch.zeros(1, 2, dtype=torch.long), "use_cache": False}
        with head.register_forward_hook(lambda *_: marker.clone()):
            try:
                logits = functional_call(model.eval(), stand_ins, (), inputs).logits
            except RuntimeError:
                if any(isinstance(each, Tensor) and each.is_meta for m in model.modules() for each in vars(m).values()):
                    return True  # it keeps tensors outside its buffers; only a plan builds those on the meta device
                raise
    return torch.equal(logits.float(), marker.float())


class _SkippingLinearLayers(TorchFunctionMode):
    """Makes linear layers give zeros, so that a pass through a model of any size takes no time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if func.__name__ == "_grouped_mm":  # the experts of transformers 5
            return args[0].new_zeros(len(args[0]), args[1].shape[-1])
        return func(*args, **kwargs or {})
