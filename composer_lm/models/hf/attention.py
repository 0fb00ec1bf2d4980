"""Attention inside Hugging Face models: documents kept apart, whatever their `position_ids` would do, and soft caps.

Models pass a four-dimensional mask to every layer as it is, through sharding and activation checkpointing too. So the
positions travel as the mask, and differ from a real one in being integers. A layer's window or chunk, which
transformers would have put into its mask, is applied here.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from composer_lm import compat
from composer_lm.models.hf.hub import towers
from composer_lm.models.ops.attention import Documents, capped_attention, visible

# Our attention's names in transformers, by the one that each stands in for. Only the models that we train get them.
_OURS = {"sdpa": "composer_lm_sdpa", "eager": "composer_lm_eager"}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_REACHES = ("sliding_window", "attention_chunk_size", "chunk_size", "window_size", "attention_window_size")
_WIDEST_IN_A_PROBE = 16


def takes_our_attention(model: Any) -> bool:
    """Whether its layers look their attention up by name. Older models have a class for each kind instead."""
    kinds = {type(module) for module in model.modules() if "Attention" in type(module).__name__}
    kinds -= {type(module) for tower in towers(model) for module in tower.modules()}
    return any("ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(kind.forward).__code__.co_names for kind in kinds)


def caps_scores(model: Any) -> bool:
    """SDPA ignores Gemma 2's soft cap, so such a model always has our attention."""
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def plain_attention(model: Any) -> str:
    """The kind of transformers' own attention that the model has, or that ours stands in for."""
    name = compat.attention_of(model)
    return _THEIRS.get(name, name)


def choose_attention(model: Any, isolates: bool) -> None:
    """Switch a model that `takes_our_attention` between that and transformers' own."""
    plain = plain_attention(model)
    compat.set_attention(model, _OURS.get(plain, plain) if isolates else plain)


def isolating_inputs(model: Any, positions: Tensor) -> dict[str, Tensor]:
    if compat.attention_of(model) in _THEIRS:
        return {"position_ids": positions, "attention_mask": positions[:, None, None, :]}
    # One real mask serves all layers. Where their windows differ, the probe finds that out.
    config, dtype = model.config.get_text_config(), model.get_input_embeddings().weight.dtype
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    return {"position_ids": positions, "attention_mask": _additive(visible(positions, window), dtype)}


def isolation_obstacle(model: Any, seq_len: int) -> str | None:
    """What no short probe can find."""
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False) and seq_len > config.floor_scale:
        return f"from {config.floor_scale:,} tokens on, it scales attention by a token's place in the row"
    return None


@contextmanager
def narrow_windows(model: Any) -> Iterator[int]:
    """Make every window and chunk so narrow that a short probe crosses it, and give the widest that is left."""
    holders = [*{id(c): c for m in model.modules() if (c := getattr(m, "config", None))}.values(), *model.modules()]
    found = [
        (each, name, vars(each)[name]) for each in holders for name in _REACHES if type(vars(each).get(name)) is int
    ]
    try:
        for holder, name, size in found:
            vars(holder)[name] = min(size, _WIDEST_IN_A_PROBE)
        yield max((min(size, _WIDEST_IN_A_PROBE) for *_, size in found), default=0)
    finally:
        for holder, name, size in found:
            vars(holder)[name] = size


def _fused(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    dropout, scale, cap = options.get("dropout", 0.0), options.get("scaling"), options.get("softcap")
    if _are_positions(attention_mask):
        documents = _documents(attention_mask, *_reach(module, options))
        mixed = documents.attend(q.type_as(v), k.type_as(v), v, dropout, scale, cap=cap)
    elif cap:
        mask = None if attention_mask is None else attention_mask[..., : k.size(2)]
        mixed = capped_attention(q.type_as(v), k.type_as(v), v, mask, dropout, scale, cap)
    else:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    return mixed.transpose(1, 2).contiguous(), None


def _eager(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    if Documents.cache is not None:
        return _fused(module, q, k, v, attention_mask, **options)
    if _are_positions(attention_mask):
        documents = _documents(attention_mask, *_reach(module, options))
        attention_mask = _additive(documents.mask(), q.dtype)
    return sys.modules[type(module).__module__].eager_attention_forward(module, q, k, v, attention_mask, **options)


def _are_positions(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.int64


def _additive(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return (~is_visible).to(dtype) * torch.finfo(dtype).min


def _reach(module: Any, options: dict[str, Any]) -> tuple[int | None, int | None]:
    """The layer's sliding window, and the size of its chunks."""
    config: Any = getattr(module, "config", None)
    kinds, number = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds[number] if kinds and number is not None else None
    if kind == "chunked_attention":
        return None, config.attention_chunk_size
    return config.sliding_window if kind == "sliding_attention" else options.get("sliding_window"), None


def _documents(mask: Tensor, window: int | None, chunk: int | None) -> Documents:
    """Found once for all layers, and kept with the mask that they share. The compiler merges the repeats itself."""
    found = {} if torch.compiler.is_compiling() else vars(mask).setdefault("documents", {})
    if (window, chunk) not in found:
        positions = mask[:, 0, 0].clone()  # a view would keep the mask alive
        found[window, chunk] = Documents(positions, window, chunk)
    return found[window, chunk]


for _theirs, _function in (("sdpa", _fused), ("eager", _eager)):
    AttentionInterface.register(_OURS[_theirs], _function)
    AttentionMaskInterface.register(_OURS[_theirs], AttentionMaskInterface()[_theirs])
