"""Writing a LoRA adapter alone, and proving that plain peft makes the trained model of it."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from composer_lm.models.hf import adapters, quantization, shape, vocabulary
from composer_lm.models.hf.hub import HubModel
from composer_lm.models.loading.base_model import in_hf_format
from composer_lm.models.loading.exports import (
    Logits,
    cast_files,
    check_files,
    exact_attention,
    logits_of_plain,
    runs_own_code,
)
from composer_lm.models.loading.trained import Trained
from data_tools.common.errors import InputError, import_extra

log = logging.getLogger(__name__)


def write_adapter(trained: Trained, folder: Path, dtype: str) -> str:
    network, recipe = trained.network, trained.recipe or {}
    if not adapters.has_adapter(getattr(network, "model", None)):
        raise InputError("This model has no adapter. Leave --adapter out, or train with model.peft_config.")
    options = recipe.get("model", {})
    if not options.get("pretrained", True):
        raise InputError("This adapter's base was drawn at random, and only the run holds it. Leave --adapter out.")
    if overrides := options.get("config_overrides"):
        log.warning(f"An adapter holds no config_overrides. Give its base these again: {overrides}")
    if options.get("load_in_4bit"):
        log.warning(
            "This adapter was trained on a base in 4 bits (NF4). On the original weights it gives other logits."
        )
    adapters.save(network.unmerged(), folder)
    settings = network.model.peft_config["default"]
    hub = HubModel(
        settings.base_model_name_or_path, settings.revision, runs_own_code(network), exact_attention(network)
    )
    if cause := _why_unreadable(hub):
        log.warning(f"The adapter is not checked, as its base cannot be read. {cause}")
        cast_files(folder, dtype)
        return "LoRA adapter"
    fix = "Its base has changed since, or the run has changed the base's weights. Leave --adapter out."
    is_rounded = recipe.get("precision") == "bf16"
    check_files(network, folder, dtype, lambda: _on_its_base(hub, options, network.vocab_size, folder), fix, is_rounded)
    return "LoRA adapter"


def _why_unreadable(hub: HubModel) -> str | None:
    try:
        with in_hf_format(hub) as found:
            found.config()
    except InputError as error:
        return str(error)
    return None


def _on_its_base(hub: HubModel, options: dict[str, Any], vocab_size: int, adapter: Path) -> Logits:
    with in_hf_format(hub) as found:
        base = found.load(AutoModelForCausalLM, found.config(options.get("config_overrides")), torch.float32)
    vocabulary.resize(base, vocab_size)
    model = import_extra("peft", "lora", "LoRA").PeftModel.from_pretrained(base, adapter)
    if options.get("load_in_4bit"):
        saved = [
            module for module in model.modules() if hasattr(module, "lora_A") or hasattr(module, "original_module")
        ]
        for parameter in (p for module in saved for name, p in module.named_parameters() if "base_layer" not in name):
            parameter.requires_grad_()  # so that they stay as they are
        quantization.quantize(shape.blocks_of(base), has_weights=True)
    return logits_of_plain(model)
