"""The parts of any Hugging Face transformer, and its FLOPs and memory, estimated from the shapes of its weights."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from composer_lm.models.hf import experts
from composer_lm.models.hf.attention import plain_attention
from composer_lm.models.hf.hub import towers
from composer_lm.models.hf.quantization import Linear4bit
from composer_lm.models.network import ElementSizes

_STEPWISE_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation")  # written out in Python, as GPT-2's is


class _Matrix(NamedTuple):
    name: str
    rows: int
    columns: int
    uses: float  # for each token. An expert has its share, and a stack of experts as many as are chosen


def blocks_of(model: Any) -> nn.ModuleList:
    elsewhere = {module for tower in towers(model) for module in tower.modules()}
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and module not in elsewhere]
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())


def block_kinds(model: nn.Module) -> tuple[type, ...]:
    return tuple({type(block) for block in blocks_of(model)})


def _matrices(model: Any) -> Iterator[_Matrix]:
    count, chosen = experts.routing(model) or (1, 1)
    for place, module in blocks_of(model).named_modules():
        shapes: dict[str, Any] = {name: p.shape for name, p in module.named_parameters(place, recurse=False)}
        if isinstance(module, Linear4bit):
            shapes = {place: (module.out_features, module.in_features)}
        for name, shape in shapes.items():
            is_expert = re.search(r"(?<!shared_)experts\.", name)
            if len(shape) == 3 and count > 1 and shape[0] == count:
                yield _Matrix(name, shape[1], shape[2], chosen)
            elif len(shape) > 1:
                yield _Matrix(name, shape[0], shape[1] * (shape[2:] or [1])[0], chosen / count if is_expert else 1)


def flops_per_token(model: Any, context: int) -> int:
    """The blocks' FLOPs, as if all their weights trained. Of the experts, only those count that a token goes to."""
    weights = sum(rows * columns * uses for _, rows, columns, uses in _matrices(model))
    return round(6 * weights) + 12 * len(blocks_of(model)) * _width(model) * context


def activation_bytes_per_token(model: Any, context: int) -> int:
    """Each matrix's inputs and outputs, half as much again for what lies between, and the scores of plain attention."""
    features = round(sum((rows + columns) * uses for _, rows, columns, uses in _matrices(model)))
    keeps_scores = _has_attention_dropout(model) or getattr(_text(model), "attn_logit_softcapping", None)
    return 6 * features + (12 * _scores_per_token(model, context) if keeps_scores else 0)


def gpu_activation_bytes_per_token(model: Any, context: int, sizes: ElementSizes, is_compiled: bool) -> float:
    """Each matrix's inputs and outputs. Uncompiled, the norms and an activation function's steps keep more."""
    blocks = blocks_of(model)
    matrices = [matrix for matrix in _matrices(model) if "lora_" not in matrix.name]
    kept = sizes.products * sum((rows + columns) * uses for _, rows, columns, uses in matrices)
    if not is_compiled:
        kept += len(blocks) * 2 * _width(model) * (4 + sizes.stream)
        stepwise = sum(type(module).__name__ in _STEPWISE_ACTIVATIONS for module in blocks.modules())
        kept += stepwise * max((max(m.rows, m.columns) for m in matrices), default=0) * (4 + 3 * sizes.products)
    if plain_attention(model) == "eager":
        return kept + _scores_per_token(model, context) * (4 + sizes.products)
    return kept + (len(blocks) * context * sizes.products if _has_attention_dropout(model) else 0)  # the masks


def _text(model: Any) -> Any:
    return model.config.get_text_config()


def _width(model: Any) -> int:
    return model.get_input_embeddings().weight.size(1)


def _has_attention_dropout(model: Any) -> bool:
    return any(value for key, value in _text(model).to_dict().items() if key.startswith("att") and "drop" in key)


def _scores_per_token(model: Any, context: int) -> int:
    return len(blocks_of(model)) * getattr(_text(model), "num_attention_heads", 0) * context
