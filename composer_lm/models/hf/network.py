"""A Hugging Face causal model as a `Network`."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig

from composer_lm.models.hf import adapters, shape
from composer_lm.models.hf.attention import choose_attention, isolating_inputs
from composer_lm.models.network import ElementSizes, Network, Scores
from composer_lm.models.ops.head_loss import head_loss, logits_loss
from data_tools.common.errors import InputError


class HFNetwork(Network):
    def __init__(self, model: Any, max_seq_len: int, isolates_documents: bool = False) -> None:
        super().__init__()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise InputError(f"The head of {type(model).__name__} is not a plain linear layer. Adapt other modules.")
        embedding.padding_idx = None  # that row gets no gradient, and the padding token is often the EOS
        self.model = model
        self.vocab_size, self.max_seq_len = len(head.weight), max_seq_len
        self._block_kinds = shape.block_kinds(model)
        model.set_output_embeddings(_Head(head, embedding, passes_through=_returns_the_heads_output(model)))
        self.isolates_documents = isolates_documents

    @property  # type: ignore[override]
    def isolates_documents(self) -> bool:
        return self._isolates

    @isolates_documents.setter
    def isolates_documents(self, isolates: bool) -> None:
        """The model keeps the attention that it trains with, which activation checkpointing runs again later."""
        self._isolates = isolates
        choose_attention(self.model, isolates)

    @property
    def head(self) -> "_Head":
        return self.model.get_output_embeddings()

    def forward(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Scores:
        output = self._run(positions, input_ids=input_ids).logits
        if self.head.passes_through:
            return head_loss(output, self.head.weight, targets, self.head.bias, by_token=self.token_losses)
        nll = logits_loss(output.float(), targets, self.token_losses)
        return Scores(nll, None if torch.is_grad_enabled() else (output.argmax(-1) == targets).sum())

    def logits(self, input_ids: Tensor, cache: "_Cache | None" = None, positions: Tensor | None = None) -> Tensor:
        output = self._run(positions, input_ids=input_ids).logits if cache is None else self._continue(input_ids, cache)
        return self.head.project(output) if self.head.passes_through else output

    def _run(self, positions: Tensor | None, use_cache: bool = False, **inputs: Any) -> Any:
        choose_attention(self.model, isolates=positions is not None)
        try:
            isolating = {} if positions is None else isolating_inputs(self.model, positions)
            return self.model(**inputs, **isolating, use_cache=use_cache)
        finally:
            choose_attention(self.model, self._isolates)

    def _continue(self, input_ids: Tensor, cache: "_Cache") -> Tensor:
        cache.ids = input_ids if cache.ids is None else torch.cat([cache.ids, input_ids], dim=1)
        # A model that keeps its state in another way reads everything again.
        unread = {"input_ids": input_ids, **cache.past} if cache.past else {"input_ids": cache.ids}
        output = self._run(None, **unread, use_cache=True)
        cache.past = {name: output[name] for name in ("past_key_values", "cache") if name in output}  # by version
        return output.logits[:, -input_ids.size(1) :]

    def new_cache(self) -> "_Cache":
        return _Cache()

    def embedding_parameters(self) -> list[nn.Parameter]:
        return [*self.model.get_input_embeddings().parameters(), *self.head.parameters()]

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(module, self._block_kinds)

    def flops_per_token(self, context: int) -> int:
        return shape.flops_per_token(self.model, context) + 6 * self.head.weight.numel()

    def activation_bytes_per_token(self) -> int:
        whole_logits = 0 if self.head.passes_through else 12 * self.vocab_size
        return shape.activation_bytes_per_token(self.model, self.max_seq_len) + whole_logits

    def gpu_activation_bytes_per_token(self, sizes: ElementSizes, is_compiled: bool) -> float:
        return shape.gpu_activation_bytes_per_token(self.model, self.max_seq_len, sizes, is_compiled)

    @property
    def holds_whole_logits(self) -> bool:  # type: ignore[override]
        return not self.head.passes_through

    def save_architecture(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        if self.model.generation_config:
            self.model.generation_config.to_json_file(folder / "generation_config.json")
        adapters.save_settings(self.model, folder)

    def inherit(self, folder: Path) -> None:
        if json.loads((folder / "config.json").read_bytes()).get("has_own_embeddings"):
            self.model.config.has_own_embeddings = True
        if (folder / "generation_config.json").exists():
            self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def unmerged(self) -> Any:
        """A copy of the model with its own kind of head, and any adapter as it is."""
        model = copy.deepcopy(self.model)
        ours = model.get_output_embeddings()
        head = nn.Linear(ours.weight.size(1), ours.weight.size(0), bias=ours.bias is not None, device="meta")
        head.weight, head.bias = ours.weight, ours.bias
        model.set_output_embeddings(head)
        choose_attention(model, isolates=False)
        return model.eval()

    def to_hf(self) -> Any:
        return adapters.merge(self.unmerged())


@dataclass
class _Cache:
    ids: Tensor | None = None
    past: Any = None


class _Head(nn.Module):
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


@torch.no_grad()
def _returns_the_heads_output(model: Any) -> bool:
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
        return func(*args, **kwargs or {})
