"""Every causal architecture of the installed transformers, made tiny by shrinking its default configuration."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from data_tools.tokenizing.vocabularies import byte_tokenizer

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WINDOW, CONTEXT, EOS = 288, 6, 64, 256
_LARGEST = 20_000_000  # parameters

_SIZES = {
    32: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width d_embed pooler_hidden_size "
    "projection_dim",
    48: "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner dim_ff ffn_hidden_size "
    "intermediate_size_mlp shared_intermediate_size feed_forward_size dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank hidden_size_per_layer_input "
    "expert_ffn_hidden_size",
    8: "head_dim kv_channels d_head dim_head v_head_dim attention_head_size laurel_rank mamba_d_state state_size "
    "global_head_dim linear_key_head_dim linear_value_head_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads rotary_dim qk_rope_head_dim qk_nope_head_dim "
    "num_local_experts num_experts n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads kv_n_heads num_experts_per_tok moe_top_k moe_topk "
    "moe_k num_experts_per_token depth linear_num_key_heads",
    1: "n_group topk_group pad_token_id first_k_dense_replace n_shared_experts",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    EOS: "eos_token_id bos_token_id decoder_start_token_id",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    "is_decoder": True,
    "initializer_range": 0.2,
    "init_std": 0.2,
    "attn_logit_softcapping": 0.5,
    "output_router_logits": True,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "no_rope_layer_interval": 2,
}
_UNSET_TOO = {"head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "n_shared_experts"}
_SAVED_WHOLE = ("emu3", "llama4", "mllama")  # the causal model is only the text part of what their makers publish
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 8}
# Where sizes must fit each other in a way of the architecture's own.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "emu3": {
        "vocabulary_map": {},
        "vq_config": {
            "base_channels": 32,
            "channel_multiplier": [1],
            "num_res_blocks": 1,
            "attn_resolutions": [],
            "codebook_size": 8,
            "hidden_size": 32,
        },
    },
    "jetmoe": {"output_router_logits": not transformers.__version__.startswith("4.")},  # there it fails on them
    "mllama_text_model": {"cross_attention_layers": [1], "rope_scaling": {"rope_type": "default"}},
    "moshi": {"sliding_window": CONTEXT},  # as published. transformers applies a shorter one only to padded batches
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4},
        "audio_config": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_blocks": 1,
            "num_attention_heads": 4,
            "ext_pw_out_channel": 32,
            "depthwise_seperable_out_channel": 32,
            "nemo_conv_channels": 32,
        },
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.5, 0.0],
    },
    "cohere2": {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "minimax": {"block_size": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 4},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "use_mamba_kernels": False,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8},
}


def _shrunk(config):
    """The arguments for a tiny configuration of this class. What is left out is derived from them again."""
    values = {}
    for name, value in config.to_dict().items():
        part = vars(config).get(name)
        if isinstance(part, PretrainedConfig):
            values[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif name in _SETTINGS and (value is not None or name in _UNSET_TOO):
            values[name] = _SETTINGS[name]
        elif ("drop" in name or "jitter" in name) and type(value) is float:
            values[name] = 0.0
    if hasattr(config, "use_sliding_window"):
        values["sliding_window"] = WINDOW
    if "kv_lora_rank" in values:  # latent attention has a key for each head, of which a part is turned
        values |= {"num_key_value_heads": 4, "head_dim": 4}
    return values | _OWN.get(config.model_type, {})


def write_tiny(kind, folder):
    """Save the model with a tokenizer of bytes. All its weights are random, also those that usually start at 0 or 1."""
    config = AutoConfig.for_model(kind, **_shrunk(AutoConfig.for_model(kind)))
    auto_class = AutoModelForImageTextToText if kind in _SAVED_WHOLE else AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > _LARGEST:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.nan_to_num_(0, 0, 0).clamp_(-3, 3).add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
