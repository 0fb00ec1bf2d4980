"""A Hugging Face causal model as a `Network`."""

import copy
import json
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig

from composer_lm import compat
from composer_lm.models.hf import adapters, attention, experts, quantization, shape
from composer_lm.models.hf.head import Head, put_head, returns_the_heads_output
from composer_lm.models.network import ElementSizes, Network, Scores, target_log_probs
from composer_lm.models.ops.head_loss import head_log_probs, head_loss, logits_loss
from composer_lm.models.probes import is_cache_exact
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)


class HFNetwork(Network):
    forward_methods = ("logits", "log_probs")

    def __init__(self, model: Any, max_seq_len: int, isolates_documents: bool = False) -> None:
        super().__init__()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not (hasattr(embedding, "weight") and hasattr(head, "weight")):
            raise InputError(f"{type(model).__name__} has no single token embedding and head. Choose another model.")
        if type(model).__module__.startswith("transformers.") and not compat.class_for(
            AutoModelForCausalLM, model.config
        ):
            raise InputError(f"transformers cannot load a saved {type(model).__name__} again. Choose another model.")
        for table in (module for module in embedding.modules() if isinstance(module, nn.Embedding)):
            table.padding_idx = None  # that row gets no gradient, and the padding token is often the EOS
        self.model = model
        self.vocab_size, self.max_seq_len = len(head.weight), max_seq_len
        self._block_kinds = shape.block_kinds(model)
        self._takes_our_attention = attention.takes_our_attention(model)
        self._has_our_attention: bool | None = None
        self._caps_scores = self._takes_our_attention and attention.caps_scores(model)
        self._balancing_weight = experts.balancing_weight(model)
        self._without_routing = {"output_router_logits": False} if experts.reports_routing(model) else {}
        self._balancing_loss: Tensor | None = None
        self._has_exact_cache: bool | None = None
        # RecurrentGemma's layers would carry the state of one pass, with its batch size and its graph, into the next.
        self._remembering = [layer for layer in model.modules() if hasattr(layer, "recurrent_states")]
        if type(head) is nn.Linear:  # and not one with an adapter
            put_head(model, Head(head, embedding, returns_the_heads_output(model)))
        self.isolates_documents = isolates_documents

    @property  # type: ignore[override]
    def isolates_documents(self) -> bool:
        return self._isolates

    @isolates_documents.setter
    def isolates_documents(self, isolates: bool) -> None:
        """The model keeps the attention that it trains with, which activation checkpointing runs again later."""
        self._isolates = isolates
        self._choose_attention(isolates)

    def _choose_attention(self, isolates: bool) -> None:
        """It reaches into the configuration only to change it, as torch.compile cannot trace that."""
        wants_ours = isolates or self._caps_scores
        if self._takes_our_attention and wants_ours != self._has_our_attention:
            attention.choose_attention(self.model, wants_ours)
            self._has_our_attention = wants_ours

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    @property
    def holds_whole_logits(self) -> bool:  # type: ignore[override]
        return not (isinstance(self.head, Head) and self.head.passes_through)

    def forward(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Scores:
        output = self._read(input_ids, positions, targets if torch.is_grad_enabled() else None)
        if not self.holds_whole_logits:
            return head_loss(output, self.head.weight, targets, self.head.bias, by_token=self.token_losses)
        nll = logits_loss(output.float(), targets, self.token_losses)
        return Scores(nll, None if torch.is_grad_enabled() else (output.argmax(-1) == targets).sum())

    def logits(
        self,
        input_ids: Tensor,
        cache: "_Cache | None" = None,
        positions: Tensor | None = None,
        places: Tensor | None = None,
    ) -> Tensor:
        if cache is not None:
            output = self._continue(input_ids, cache)
        else:
            output = self._read(input_ids, positions, input_ids if torch.is_grad_enabled() else None)
        output = output if places is None else output.flatten(0, 1)[places]
        return output if self.holds_whole_logits else self.head.project(output)

    def log_probs(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        output = self._read(input_ids, positions, targets if torch.is_grad_enabled() else None)
        if self.holds_whole_logits:
            return target_log_probs(output, targets)
        return head_log_probs(output, self.head.weight, targets, self.head.bias)

    def auxiliary_losses(self) -> dict[str, Tensor]:
        loss, self._balancing_loss = self._balancing_loss, None
        return {} if loss is None else {"load_balancing": self._balancing_weight * loss}

    def _read(self, input_ids: Tensor, positions: Tensor | None = None, targets: Tensor | None = None) -> Tensor:
        """A pass over whole rows. With `targets`, it also computes any balancing loss."""
        if positions is None and self._caps_scores:  # as one document a row, so that a GPU needs no table of scores
            positions = torch.arange(input_ids.size(1), device=input_ids.device).expand_as(input_ids)
        self._choose_attention(positions is not None)
        for layer in self._remembering:
            layer.recurrent_states = None
        try:
            inputs: dict[str, Any] = {"input_ids": input_ids}
            if positions is not None:
                inputs.update(attention.isolating_inputs(self.model, positions))
            if self._balancing_weight and targets is not None:
                return self._balanced(inputs, targets)
            return self._run(**inputs).logits
        finally:
            self._choose_attention(self._isolates)

    def _run(self, use_cache: bool = False, **inputs: Any) -> Any:
        return self.model(**inputs, **self._without_routing, use_cache=use_cache)

    def _balanced(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        """A pass in which the model computes its own balancing loss."""
        real = {"attention_mask": experts.real_tokens(targets).long()}
        with experts.with_mask_inside(self.model, inputs.get("attention_mask")):
            output = self.model(**inputs | real, use_cache=False, output_router_logits=True)
        self._balancing_loss = loss if isinstance(loss := output.get("aux_loss"), Tensor) else None
        return output.logits

    def _continue(self, input_ids: Tensor, cache: "_Cache") -> Tensor:
        cache.ids = input_ids if cache.ids is None else torch.cat([cache.ids, input_ids], dim=1)
        if not cache.is_used:
            return self._read(cache.ids)[:, -input_ids.size(1) :]
        # A model that keeps its state in another way reads everything again.
        unread = {"input_ids": input_ids, **cache.past} if cache.past else {"input_ids": cache.ids}
        output = self._run(**unread, use_cache=True)
        cache.past = {name: output[name] for name in ("past_key_values", "cache") if name in output}  # by version
        return output.logits[:, -input_ids.size(1) :]

    def new_cache(self) -> "_Cache":
        """Where transformers' cache fails a probe, as for some architectures, the whole text is read for each token."""
        if self._has_exact_cache is None:
            self._has_exact_cache = is_cache_exact(self, _Cache())
        return _Cache(is_used=self._has_exact_cache)

    def narrow_windows(self) -> AbstractContextManager[int]:
        return attention.narrow_windows(self.model)

    def isolation_obstacle(self) -> str | None:
        return attention.isolation_obstacle(self.model, self.max_seq_len)

    def report(self) -> None:
        experts.report(self.model)

    def continue_as_first_released(self) -> None:
        if self._balancing_weight:
            log.warning("This run continues without the experts' balancing loss, as an earlier release began it.")
            self._balancing_weight, self.model.config.get_text_config().output_router_logits = 0.0, False

    def check_balancing(self) -> None:
        """Some versions of transformers fail to compute some architectures' balancing loss."""
        if not self._balancing_weight:
            return
        ids = torch.zeros(1, 2, dtype=torch.long)
        try:
            with torch.no_grad():
                self.eval()._read(ids, targets=ids)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise InputError(
                f"transformers cannot compute the balancing loss of {type(self.model).__name__} ({error}). Upgrade it, "
                "or set model.config_overrides.output_router_logits=false."
            ) from None
        self._balancing_loss = None

    def embedding_parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys([*self.model.get_input_embeddings().parameters(), *self.head.parameters()]))

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(module, self._block_kinds)

    def flops_per_token(self, context: int) -> int:
        return shape.flops_per_token(self.model, context) + 6 * self.head.weight.numel()

    def activation_bytes_per_token(self) -> int:
        whole_logits = 12 * self.vocab_size if self.holds_whole_logits else 0
        return shape.activation_bytes_per_token(self.model, self.max_seq_len) + whole_logits

    def gpu_activation_bytes_per_token(self, sizes: ElementSizes, is_compiled: bool) -> float:
        return shape.gpu_activation_bytes_per_token(self.model, self.max_seq_len, sizes, is_compiled)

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

    def export_obstacle(self) -> str | None:
        return adapters.merge_obstacle(self.model)

    def unmerged(self) -> Any:
        """A copy of the model with its own kind of head and of linear layer, and any adapter as it is."""
        model = copy.deepcopy(self.model)
        if isinstance(self.head, Head):
            put_head(model, model.get_output_embeddings().as_linear())
        quantization.dequantize(model)
        attention.choose_attention(model, isolates=False)
        return model.eval()

    def to_hf(self) -> Any:
        return adapters.merge(self.unmerged())


@dataclass
class _Cache:
    ids: Tensor | None = None
    past: Any = None
    is_used: bool = True
