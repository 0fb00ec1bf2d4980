"""Tiny Hugging Face models, saved with a tokenizer as a pretrained one would be."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from composer_lm.workflows.fit import fit
from tests import runs

_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "gpt2": {"n_embd": 32, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4},
    "mixtral": _LLAMA | {"num_local_experts": 12, "num_experts_per_tok": 2, "num_hidden_layers": 1},
    "granitemoe": _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gemma2": _LLAMA | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "gptj": {"n_embd": 32, "n_head": 4, "rotary_dim": 4},
    "bloom": {"hidden_size": 32, "n_head": 4},
    "bert": {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4},
}


def write_base(folder, kind, shards, seed=0, auto_class=AutoModelForCausalLM, **settings):
    """Its padding token is its EOS."""
    tokenizer = AutoTokenizer.from_pretrained(f"{shards}/tokenizer")
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 64}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | SHAPES[kind] | settings, **ids, initializer_range=0.1)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def adapting(base, shards, run_dir, *overrides):
    """Overrides for `runs.GPT` that train `base`."""
    kept = [override for override in runs.tiny(shards, run_dir) if not override.startswith("model.")]
    return [*kept, f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {base}}}", *overrides]


def adapt(base, shards, run_dir, *overrides, recipe=runs.GPT):
    return fit(recipe, adapting(base, shards, run_dir, *overrides))
