"""Foundry's `model` and `tokenizer`."""

from typing import Any

from composer_lm.recipe.foundry.section import SPEED_ONLY, Section

_ATTENTION = "replaced by torch's fused attention, which computes the same"
_NORMS = dict.fromkeys(["low_precision_layernorm", "layernorm"], "layernorm") | dict.fromkeys(
    ["low_precision_rmsnorm", "rmsnorm", "triton_rmsnorm"], "rmsnorm"
)
_MLPS = {("mptmlp", "gelu"): "gelu", ("mptglu", "gelu"): "geglu", ("mptglu", "silu"): "swiglu"}
# A mapping of attn_config, the values that leave attention plain, and the key that then has no effect.
_VARIANTS: list[tuple[str, dict[str, Any], str]] = [
    ("rope_dail_config", {"type": "original", "pos_idx_in_fp32": True}, "xpos_scale_base"),
    ("rope_hf_config", {"type": "no_scaling"}, "factor"),
    ("attn_temperature_tuning", {"attn_scale": 0}, "floor_scale"),
]
_INIT_KEYS = ["init_std", "emb_init_std", "init_gain", "fan_mode", "init_nonlinearity", "init_div_is_residual"]


def translate_model(top: Section) -> None:
    model = top / "model"
    name = model.values.get("name")
    if name in ("hf_t5", "contrastive_lm", "finetune_embedding_model"):
        raise (model.place / "name").error(f"{name} is not supported. Choose mpt_causal_lm or hf_causal_lm.")
    if name not in ("mpt_causal_lm", "hf_causal_lm"):
        return
    model.drop_nulls()
    model.replace("use_train_metrics", "replaced by this trainer's metrics")
    model.only(additional_train_metrics=None, additional_eval_metrics=None)
    is_meta = model.choose("init_device", {"cpu": False, "meta": True, "mixed": True}, "cpu")
    if is_meta and name == "mpt_causal_lm" and top.values.get("fsdp_config"):
        (top / "fsdp_config").default(init_device="meta")
    elif is_meta:
        model.note("init_device", "replaced by cpu: each rank builds it whole, unless fsdp_config.init_device=meta")
    (_mpt if name == "mpt_causal_lm" else _hugging_face)(model)


def translate_tokenizer(tokenizer: Section) -> None:
    if tokenizer.values.get("name") == "tiktoken":
        raise (tokenizer.place / "name").error("tiktoken is not supported. Name a Hugging Face tokenizer.")
    options = tokenizer.take("kwargs")
    options.replace("model_max_length use_fast pad_token", SPEED_ONLY)
    options.replace("token use_auth_token", "replaced by the login of the hub's client, or HF_TOKEN")
    options.replace("trust_remote_code", "left out: a tokenizer that needs its own code is refused")
    options.only(padding_side="right")
    for key in options.values:
        raise (options.place / key).error("this is not supported. Save a tokenizer that has it, and name that folder.")


def _hugging_face(model: Section) -> None:
    model.replace("use_flash_attention_2", _ATTENTION)
    model.replace("use_auth_token", "replaced by the login of the hub's client, or HF_TOKEN")
    model.replace("should_save_peft_only", "replaced by `composer-lm export --adapter`")
    model.only(load_in_8bit=False)
    model.only("Remove it, and for another tokenizer set model.embedding_init.", allow_embedding_resizing=False)
    model.default(isolate_documents=False)
    overrides = model / "config_overrides"
    attention = overrides / "attn_config"
    attention.replace("attn_impl", _ATTENTION)
    attention.only("Set model.isolate_documents instead.", attn_uses_sequence_id=False)
    if overrides.values.get("attn_config") == {}:
        del overrides.values["attn_config"]
    if (lora := model / "peft_config").values:
        lora.default(lora_alpha=8, target_modules=None)  # peft's defaults


def _mpt(model: Section) -> None:
    model.replace("loss_fn", "replaced by the chunked cross-entropy, which computes the same")
    model.replace("use_cache use_pad_tok_in_ffn verbose", SPEED_ONLY)
    if isinstance(model.values.get("fc_type"), dict):
        model.values["fc_type"] = model.take("fc_type").finish(["name"]).get("name")
    width, heads = model.values.get("d_model", 2048), model.values.get("n_heads", 16)
    is_sized = isinstance(width, int) and isinstance(heads, int) and heads > 0
    model.only(fc_type="torch", head_dim=width // heads if is_sized else None)
    model.only(attention_bias=not model.values.get("no_bias", False), norm_eps=1e-5, embedding_fraction=1)
    model.only(logit_scale=None, final_logit_softcapping=None, block_overrides=None)
    norm = model.choose("norm_type", _NORMS, "low_precision_layernorm")
    attention = _attention(model.take("attn_config"))
    if not model.values.pop("learned_pos_emb", True) and attention["positions"] == "learned":
        raise (model.place / "learned_pos_emb").error("the model would have no positions. Turn on alibi or rope.")
    rest = _mlp(model.take("ffn_config")) | _initialiser(model.take("init_config"))
    model.values |= {"name": "mpt", "norm": norm, **attention, **rest}
    model.default(vocab_size=50368, max_seq_len=2048)


def _attention(attention: Section) -> dict[str, Any]:
    attention.drop_nulls()
    attention.replace("attn_impl", _ATTENTION)
    attention.replace("fused_qkv rope_impl", SPEED_ONLY)
    attention.only(qk_ln=False, qk_gn=False, prefix_lm=False, nope=False, sliding_window_size=-1)
    attention.only(attn_logit_softcapping=None, kv_dim=None)
    for key, plain, idle in _VARIANTS:
        variant = attention.take(key)
        variant.only(**plain)
        variant.replace(idle, SPEED_ONLY)
        variant.finish()

    alibi, rope = attention.values.pop("alibi", False), attention.values.pop("rope", False)
    if alibi and rope:
        raise (attention.place / "rope").error("alibi and rope both give the positions. Keep one.")
    for key, is_used in [("alibi_bias_max", alibi), ("rope_theta", rope)]:
        if not is_used:
            attention.replace(key, SPEED_ONLY)
    options: dict[str, Any] = {"positions": "alibi" if alibi else "rotary" if rope else "learned"}
    kinds = {"multihead_attention": None, "multiquery_attention": 1, "grouped_query_attention": "kv_n_heads"}
    groups = attention.choose("attn_type", kinds, "multihead_attention")
    if groups == "kv_n_heads" and not (groups := attention.values.pop("kv_n_heads", None)):
        raise (attention.place / "kv_n_heads").error("grouped_query_attention requires this. Add it.")
    if attention.values.pop("attn_uses_sequence_id", False):
        options["isolate_documents"] = True
        attention.note(
            "attn_uses_sequence_id",
            "replaced by isolate_documents, which also restarts positions and does not score a document's first token",
        )
    rest = attention.finish(["attn_pdrop", "clip_qkv", "softmax_scale", "alibi_bias_max", "rope_theta"])
    return options | rest | {"n_kv_heads": groups}


def _mlp(mlp: Section) -> dict[str, Any]:
    mlp.drop_nulls()
    activation = mlp.take("ffn_act_fn")
    activation.only(approximate="none")
    pair = str(mlp.values.pop("ffn_type", "mptmlp")), str(activation.finish(["name"]).get("name", "gelu"))
    if pair not in _MLPS:
        choices = ", ".join(" with ".join(each) for each in _MLPS)
        raise (mlp.place / "ffn_type").error(f"{' with '.join(pair)} is not supported. Choose from: {choices}.")
    return {"mlp": _MLPS[pair], **mlp.finish(["ffn_hidden_size"])}


def _initialiser(init: Section) -> dict[str, Any]:
    init.drop_nulls()
    init.replace("verbose", SPEED_ONLY)
    init.only("Set emb_init_std instead.", emb_init_uniform_lim=None)
    return {"init": init.values.pop("name", "kaiming_normal_"), **init.finish(_INIT_KEYS)}
