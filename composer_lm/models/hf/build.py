"""The options of `hf_causal_lm` -> a network: its weights, its vocabulary, its adapter, and what is frozen."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, GenerationConfig

from composer_lm.models.embedding_init.swap import check_files
from composer_lm.models.hf import adapters, quantization, shape, vocabulary
from composer_lm.models.hf.attention import plain_attention
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.hf.hub import HubModel, context_of, rebuilt, towers
from composer_lm.models.hf.network import HFNetwork
from composer_lm.models.pretrained import Origin
from composer_lm.models.probes import check_attention
from data_tools.common.errors import Failure, InputError

log = logging.getLogger(__name__)


def build(options: HFCausalConfig, hub: HubModel | None = None) -> HFNetwork:
    """Here and in `start`, `hub` stands in for the model that the options name."""
    hub = hub or hub_of(options)
    config = _config(options, hub, has_new_vocabulary=bool(options.embedding_init) or not options.pretrained)
    return _finish(options, hub.new(AutoModelForCausalLM, config, is_initialised=False), _adapter(options), False)


def restore(options: HFCausalConfig, folder: Path) -> HFNetwork:
    name = options.pretrained_model_name_or_path
    model = rebuilt(AutoModelForCausalLM, folder, name, options.trust_remote_code, _attention(options))
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return _finish(options, model, adapters.settings(str(folder)) if options.has_adapter else None, False)


def start(options: HFCausalConfig, origin: Origin, hub: HubModel | None = None) -> HFNetwork:
    hub, adapter, saved = hub or hub_of(options), _adapter(options), options.pretrained_lora_id_or_path
    config = _config(options, hub, has_new_vocabulary=not options.pretrained)
    if options.embedding_init:
        check_files(options.embedding_init, options.focus, options.wechsel)
    elif options.pretrained:
        vocabulary.check_tokenizer(hub, saved, config, options.vocab_size, origin.tokenizer)
    if options.pretrained:
        model = hub.load(AutoModelForCausalLM, config, origin.dtype)
    else:
        model = hub.new(AutoModelForCausalLM, config)
    if options.embedding_init:
        vocabulary.swap_embeddings(options, model, hub.tokenizer(), origin)
    weights = adapters.read_weights(saved) if saved else {}
    names = [
        name
        for each in adapters.embedding_names(model)
        for name in (each, each.replace(".weight", ".base_layer.weight"))
    ]
    brought = next((weights[name] for name in names if name in weights), None)
    is_resized = brought is not None and len(brought) != len(model.get_input_embeddings().weight)
    if brought is not None:
        vocabulary.resize(model, len(brought))
        adapters.fit_ends(model, adapter, weights)
        model.config.has_own_embeddings = True
    has_other_ids = brought is not None and (is_resized or not adapter.modules_to_save)
    if options.embedding_init not in (None, "extend") or has_other_ids or not options.pretrained:
        vocabulary.take_special_ids(model, origin.tokenizer)
    if options.attn_implementation not in (None, kind := plain_attention(model)):
        replacement = "torch's fused attention" if kind == "sdpa" else f"{kind}, as the model has no SDPA"
        log.info(f"attn_implementation: {options.attn_implementation} is replaced by {replacement}.")
    network = _finish(options, model, adapter, True, weights)
    with _running(hub.name):
        check_attention(network, hub.name, options.isolate_documents)
    network.check_balancing()
    return network


def hub_of(options: HFCausalConfig) -> HubModel:
    name, is_type = options.model_type or options.pretrained_model_name_or_path, bool(options.model_type)
    return HubModel(name, options.revision, options.trust_remote_code, _attention(options), is_model_type=is_type)


def _attention(options: HFCausalConfig) -> str | None:
    """Without one, transformers takes SDPA where it can. Flash and flex attention compute the same."""
    return "eager" if options.attn_implementation == "eager" else None


def _adapter(options: HFCausalConfig) -> Any:
    source = options.peft_config or options.pretrained_lora_id_or_path
    if not source:
        return None
    adapter = adapters.settings(source)
    adapter.base_model_name_or_path, adapter.revision = options.pretrained_model_name_or_path, options.revision
    return adapter


def _config(options: HFCausalConfig, hub: HubModel, has_new_vocabulary: bool) -> Any:
    overrides = options.config_overrides or {}
    config = hub.config(overrides)
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{hub.name} is stored quantised, so it cannot be trained. Name the original, and for QLoRA set "
            "model.load_in_4bit=true."
        )
    if options.max_seq_len > (context := context_of(config)):
        raise InputError(f"{hub.name} takes {context} tokens, and a row has {options.max_seq_len}. Lower max_seq_len.")
    if has_new_vocabulary and options.embedding_init == "extend":
        text.vocab_size = max(options.vocab_size, text.vocab_size)
    elif has_new_vocabulary:
        size = max(options.vocab_size, overrides.get("vocab_size", 0))
        text.update({"vocab_size": size, **dict.fromkeys(vocabulary.SPECIAL_IDS)})
    return config


@contextmanager
def _running(name: str) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:  # of any kind, from any of a hundred architectures
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"{name} cannot be run on text alone ({type(error).__name__}: {cause}). Check any config_overrides, or "
            "choose another model."
        ) from None


def _finish(
    options: HFCausalConfig, model: Any, adapter: Any, has_weights: bool, weights: dict[str, Any] | None = None
) -> HFNetwork:
    if adapter:
        adapters.add(model, adapter, has_weights)  # which freezes all else
    if weights:
        adapters.attach(model, weights, str(options.pretrained_lora_id_or_path))
    if options.load_in_4bit:
        quantization.quantize(shape.blocks_of(model), has_weights)
    for tower in towers(model):
        tower.requires_grad_(False)
    with _running(options.model_type or options.pretrained_model_name_or_path):
        network = HFNetwork(model, options.max_seq_len, options.isolate_documents)
    if options.trains == "embeddings":
        network.requires_grad_(False)
    if options.trains.endswith("embeddings"):
        for parameter in network.embedding_parameters():
            parameter.requires_grad_()
    if options.has_adapter and (options.embedding_init or options.trains != "adapter"):
        model.config.has_own_embeddings = True  # so a saved adapter must bring them along
    return network
