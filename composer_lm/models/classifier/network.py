"""An encoder, a pooling and a head."""

import copy
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from composer_lm.models.classifier.config import ClassifierConfig
from composer_lm.models.hf import shape
from composer_lm.models.hf.hub import is_encoder
from composer_lm.models.loading.own_format import write_classifier
from composer_lm.models.network import ElementSizes, Trainable
from data_tools.common.errors import InputError


class ClassifierNetwork(Trainable):
    def __init__(self, encoder: Any, options: ClassifierConfig) -> None:
        super().__init__()
        self.options, self.labels = options, list(options.labels)
        self.vocab_size, self.max_seq_len = options.vocab_size, options.max_seq_len
        self.is_causal = not is_encoder(encoder.config)
        self.pooling = options.pooling or ("last" if self.is_causal else "mean")
        if self.pooling == "first" and self.is_causal:
            raise InputError("A causal model's first token sees nothing of the text. Set model.pooling=last.")
        self.encoder = encoder
        self._block_kinds = shape.block_kinds(encoder)
        if self.pooling != "stock":
            if getattr(encoder, "pooler", None) is not None:
                encoder.pooler = None  # BERT's own, which nothing here reads
            self.head = Head(encoder.config.hidden_size, options, self.pooling, has_bias=not self._has_plain_head)
        if options.train == "head":
            encoder.base_model.requires_grad_(False)

    def forward(self, input_ids: Tensor, lengths: Tensor, first_lengths: Tensor | None = None) -> Tensor:
        """The logits of the classes, for rows that are padded on the right. Pairs have `first_lengths` too."""
        columns = torch.arange(input_ids.size(1), device=input_ids.device)
        is_real, segments = columns < lengths[:, None], {}
        if first_lengths is not None and self._takes_segments:
            segments["token_type_ids"] = (is_real & (columns >= first_lengths[:, None])).long()
        padded = input_ids.masked_fill(~is_real, self.encoder.config.pad_token_id or 0)
        output = self.encoder(input_ids=padded, attention_mask=is_real.long(), **segments)
        return output.logits if self.pooling == "stock" else self.head(output.last_hidden_state, is_real)

    @property
    def _takes_segments(self) -> bool:
        return getattr(self.encoder.config, "type_vocab_size", 0) > 1

    @property
    def _has_plain_head(self) -> bool:
        """A causal model's own classification head is one linear layer without bias, on the last token."""
        return self.is_causal and self.pooling == "last" and not self.options.hidden_sizes

    def has_hf_class(self, tokenizer: Any) -> bool:
        config = self.encoder.config
        has_class = config.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        # Such a head reads the last token that is not padding, and some tokenizers end every text with that one.
        ends_in_padding = tokenizer("a")["input_ids"][-1:] == [config.pad_token_id]
        return self.pooling == "stock" or (self._has_plain_head and has_class and not ends_in_padding)

    has_stock_equal = has_hf_class  # its name in the first release

    def export_note(self, tokenizer: Any) -> str | None:
        if self.has_hf_class(tokenizer):
            return None
        if (kind := self.encoder.config.model_type) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            also = ", and remove hidden_sizes" if self.options.hidden_sizes else ""
            fix = f"For an export that does, set model.pooling=stock{also}."
        else:
            fix = f"transformers has no classifier of the type {kind}, so no pooling would."
        return (
            f"With this head (pooling: {self.pooling}), the export will work in `composer-lm predict`, but will not "
            f"load in transformers.pipeline. {fix}"
        )

    def to_hf(self) -> Any:
        if self.pooling == "stock":
            return copy.deepcopy(self.encoder).eval()
        if not self._has_plain_head:
            raise InputError("No Hugging Face class has this head. For one that has, train with model.pooling=stock.")
        model = AutoModelForSequenceClassification.from_config(copy.deepcopy(self.encoder.config))
        model.base_model.load_state_dict(self.encoder.state_dict())
        model.score.load_state_dict(self.head.out.state_dict())
        return model.eval()

    def export(self, folder: Path, tokenizer: Any) -> str:
        """Save it for plain transformers or, if no class there has its head, for `predict`. Returns which it is."""
        tokenizer.model_max_length = self.max_seq_len
        # A Hugging Face class finds a text's end by the padding token, and may count positions from the row's start.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.encoder.config.pad_token_id)
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        if self.options.text_pairs and self._takes_segments:
            names = ["input_ids", "token_type_ids", "attention_mask"]
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
        if not self.has_hf_class(tokenizer):
            write_classifier(self, folder)
            return "classifier for `composer-lm predict`"
        model = self.to_hf()
        model.config.text_pairs = self.options.text_pairs
        model.save_pretrained(folder)
        return type(model).__name__

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(module, self._block_kinds)

    def flops_per_token(self, context: int) -> int:
        return shape.flops_per_token(self.encoder, context)

    def activation_bytes_per_token(self) -> int:
        return shape.activation_bytes_per_token(self.encoder, self.max_seq_len)

    def gpu_activation_bytes_per_token(self, sizes: ElementSizes, is_compiled: bool) -> float:
        return shape.gpu_activation_bytes_per_token(self.encoder, self.max_seq_len, sizes, is_compiled)

    def embedding_parameters(self) -> list[nn.Parameter]:
        body = set(self.encoder.base_model.parameters()) - set(self.encoder.get_input_embeddings().parameters())
        return [parameter for parameter in self.parameters() if parameter not in body]

    def save_architecture(self, folder: Path) -> None:
        self.encoder.config.save_pretrained(folder)

    def inherit(self, folder: Path) -> None:
        if getattr(self.encoder.config, "pad_token_id", None) is None:
            self.encoder.config.pad_token_id = json.loads((folder / "config.json").read_bytes()).get("pad_token_id")


class Head(nn.Module):
    def __init__(self, width: int, options: ClassifierConfig, pooling: str, has_bias: bool) -> None:
        super().__init__()
        self.pooling, classes, widths = pooling, len(options.labels), [width, *options.hidden_sizes]
        self.queries = nn.Linear(width, classes, bias=False) if pooling == "attention" else None
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            norm = [nn.LayerNorm(outputs)] if options.layer_norm else []
            self.hidden.extend([nn.Linear(inputs, outputs), nn.Dropout(options.dropout), *norm, nn.GELU()])
        self.out = nn.Linear(widths[-1], classes, bias=has_bias)

    def forward(self, states: Tensor, is_real: Tensor) -> Tensor:
        if self.queries is not None:  # each class is scored on the state that its own query has pooled
            weights = self.queries(states).masked_fill(~is_real[..., None], -torch.inf).softmax(1)
            return (self.hidden(weights.mT.type_as(states) @ states) * self.out.weight).sum(-1) + self.out.bias
        if self.pooling == "mean":
            pooled = (states * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        elif self.pooling == "last":
            pooled = states[torch.arange(len(states), device=states.device), is_real.sum(1) - 1]
        else:
            pooled = states[:, 0]
        return self.out(self.hidden(pooled))
