"""`gpt` as a Hugging Face class, so that an export loads anywhere without remote code."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from data_tools.common.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from composer_lm.models.gpt.config import GPTConfig

NORM_EPS = 1e-5  # of every norm in `gpt`
Weights = Mapping[str, Tensor]

# The values that each class can express. A switch that is not listed is free.
Switches = dict[str, list[object]]
_LLAMA_LIKE: Switches = {"positions": ["rotary"], "norm": ["rmsnorm"]}
_GPT2_LIKE: Switches = {"positions": ["learned"], "norm": ["layernorm"]}
SWITCHES: dict[str, Switches] = {
    "Qwen3": {**_LLAMA_LIKE, "qk_norm": [True], "mlp": ["swiglu", "relu2"], "bias": [False]},
    "Llama": {**_LLAMA_LIKE, "qk_norm": [False], "mlp": ["swiglu", "relu2"], "sliding_window": [None]},
    "GPT-2": {**_GPT2_LIKE, "qk_norm": [False], "mlp": ["gelu", "relu2"], "sliding_window": [None]},
}


def export_obstacle(config: GPTConfig) -> str | None:
    """Why no Hugging Face class has this mix of switches, with the fewest changes that reach one. None if one has."""
    changes = {
        family: [
            f"model.{key}=" + json.dumps(values[0]).strip('"')
            for key, values in switches.items()
            if getattr(config, key) not in values
        ]
        for family, switches in SWITCHES.items()
    }
    fewest = min(map(len, changes.values()))
    if fewest == 0:
        return None
    fixes = [f"{' '.join(needed)} (for {family})" for family, needed in changes.items() if len(needed) == fewest]
    return (
        "No Hugging Face class has this model's mix of switches, so it cannot be exported. "
        f"For one that can, train with {' or '.join(fixes)}."
    )


def to_hf(config: GPTConfig, ours: Weights) -> PreTrainedModel:
    """The model on the CPU, in eval mode and in the dtype of the state dict `ours`. It has no special-token ids."""
    if obstacle := export_obstacle(config):
        raise InputError(obstacle)
    ours = _with_scales_folded_in(config, ours)
    if config.positions == "learned":
        return filled(config, ours, _gpt2_settings(config), _gpt2_weights(config, ours))
    return filled(config, ours, _llama_settings(config), _llama_weights(config, ours))


def _with_scales_folded_in(config: GPTConfig, ours: Weights) -> Weights:
    """No Hugging Face class scales its logits and its residual branches, so the weights before them do."""
    ratios = {r"norm\.\w+": config.width_ratio, r"blocks\.\d+\.(attention|mlp)\.out\.\w+": config.depth_ratio}
    scaled = ((pattern, ratio) for pattern, ratio in ratios.items() if ratio != 1)
    return {**ours} | {
        name: ours[name] / ratio for pattern, ratio in scaled for name in ours if re.fullmatch(pattern, name)
    }


def filled(config: GPTConfig, ours: Weights, settings: dict[str, Any], weights: dict[str, Tensor]) -> PreTrainedModel:
    """The Hugging Face model of these settings, with these weights and our head."""
    from transformers import AutoConfig, AutoModelForCausalLM

    weights["lm_head.weight"] = ours["embedding.weight" if config.tie_embeddings else "head.weight"]
    settings = settings | {"tie_word_embeddings": config.tie_embeddings, "initializer_range": config.init_std}
    hf_config = AutoConfig.for_model(**settings, vocab_size=config.vocab_size, bos_token_id=None, eos_token_id=None)
    # Its throwaway initial weights must not move the random state of a run that exports as it goes.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = AutoModelForCausalLM.from_config(hf_config)
    model.load_state_dict({name: w.to("cpu", copy=True).contiguous() for name, w in weights.items()}, assign=True)
    model.tie_weights()
    return model.eval()


def _gpt2_settings(config: GPTConfig) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_positions": config.max_seq_len,
        "n_embd": config.d_model,
        "n_head": config.n_heads,
        "n_layer": config.n_layers,
        "n_inner": config.mlp_width,
        "activation_function": config.mlp,
        "layer_norm_epsilon": NORM_EPS,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout),
    }


def _gpt2_weights(config: GPTConfig, ours: Weights) -> dict[str, Tensor]:
    modules = {"ln_f": "norm"}
    for layer in range(config.n_layers):
        modules |= {
            f"h.{layer}.ln_1": f"blocks.{layer}.attention_norm",
            f"h.{layer}.attn.c_attn": f"blocks.{layer}.attention.qkv",
            f"h.{layer}.attn.c_proj": f"blocks.{layer}.attention.out",
            f"h.{layer}.ln_2": f"blocks.{layer}.mlp_norm",
            f"h.{layer}.mlp.c_fc": f"blocks.{layer}.mlp.up",
            f"h.{layer}.mlp.c_proj": f"blocks.{layer}.mlp.out",
        }
    weights = {"transformer.wte.weight": ours["embedding.weight"], "transformer.wpe.weight": ours["positions.weight"]}
    for target, source in modules.items():
        weight = ours[f"{source}.weight"]
        bias = ours[f"{source}.bias"] if config.bias else weight.new_zeros(len(weight))
        if source.endswith("qkv"):
            weight, bias = _ungrouped(config, weight), _ungrouped(config, bias)
        weights[f"transformer.{target}.weight"] = weight.t()  # GPT-2 stores its matrices as (in, out)
        weights[f"transformer.{target}.bias"] = bias
    return weights


def _ungrouped(config: GPTConfig, qkv: Tensor) -> Tensor:
    """GPT-2 has no grouped queries, so each query head gets its own copy of its group's keys and values."""
    heads = [part.unflatten(0, (-1, config.head_dim)) for part in qkv.split(config.qkv_widths)]
    return torch.cat([part.repeat_interleave(config.n_heads // len(part), dim=0) for part in heads]).flatten(0, 1)


def _llama_settings(config: GPTConfig) -> dict[str, Any]:
    family: dict[str, Any] = (
        {"model_type": "qwen3"} if config.qk_norm else {"model_type": "llama", "mlp_bias": config.bias}
    )
    if config.sliding_window:
        kinds = ["sliding_attention" if n in config.windows else "full_attention" for n in range(config.n_layers)]
        family |= {"use_sliding_window": True, "sliding_window": config.sliding_window, "layer_types": kinds}
    return family | {
        "max_position_embeddings": config.max_seq_len,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "num_hidden_layers": config.n_layers,
        "intermediate_size": config.mlp_width,
        "hidden_act": "silu" if config.mlp == "swiglu" else "relu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": config.rotary_base,
        "attention_bias": config.bias,
        "attention_dropout": config.dropout,
    }


def _llama_weights(config: GPTConfig, ours: Weights) -> dict[str, Tensor]:
    """Qwen3 is Llama with QK-norm, and names its weights alike."""
    weights = {"model.embed_tokens.weight": ours["embedding.weight"], "model.norm.weight": ours["norm.weight"]}
    for layer in range(config.n_layers):
        source, target = f"blocks.{layer}", f"model.layers.{layer}"
        weights[f"{target}.input_layernorm.weight"] = ours[f"{source}.attention_norm.weight"]
        weights[f"{target}.post_attention_layernorm.weight"] = ours[f"{source}.mlp_norm.weight"]
        for norm in ("q_norm", "k_norm") if config.qk_norm else ():
            weights[f"{target}.self_attn.{norm}.weight"] = ours[f"{source}.attention.{norm}.weight"]
        for kind in ("weight", "bias") if config.bias else ("weight",):
            q, k, v = ours[f"{source}.attention.qkv.{kind}"].split(config.qkv_widths)
            up = ours[f"{source}.mlp.up.{kind}"]
            gate, up = up.chunk(2) if config.mlp == "swiglu" else (up, up)  # relu(x)² = relu(x)·x
            weights |= {
                f"{target}.self_attn.q_proj.{kind}": q,
                f"{target}.self_attn.k_proj.{kind}": k,
                f"{target}.self_attn.v_proj.{kind}": v,
                f"{target}.self_attn.o_proj.{kind}": ours[f"{source}.attention.out.{kind}"],
                f"{target}.mlp.gate_proj.{kind}": gate,
                f"{target}.mlp.up_proj.{kind}": up,
                f"{target}.mlp.down_proj.{kind}": ours[f"{source}.mlp.out.{kind}"],
            }
    return weights
