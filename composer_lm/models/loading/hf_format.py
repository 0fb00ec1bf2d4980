"""A model or an adapter in Hugging Face's format: on the hub, in a folder, or at a URL."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from composer_lm import registry
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.loading.own_format import DESCRIPTION, read_classifier
from composer_lm.models.pretrained import Origin
from data_tools.common.errors import InputError
from data_tools.common.storage import Store, is_url
from data_tools.tokenizing.tokenizer import load_tokenizer, vocab_size

ADAPTER_CONFIG = "adapter_config.json"
ISOLATED = "isolated_documents.txt"  # marks the export of a model that was trained with documents kept apart


def is_hf_format(location: str) -> bool:
    if is_url(location) or Path(location.partition("/")[0] or "/").expanduser().exists():
        return bool({"config.json", ADAPTER_CONFIG, DESCRIPTION} & Store(location).files().keys())
    return bool(re.fullmatch(r"[\w.-]+(/[\w.-]+)?", location))


@contextmanager
def on_disk(location: str) -> Iterator[str]:
    """Download a URL to a folder that lasts until the context ends. A folder or a name stays as it is."""
    if not is_url(location):
        yield location
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in Store(location).files():
            (Store(location) / name).download(Path(scratch, name))
        yield scratch


def load_hf_format(location: str, base: str | None, trust_remote_code: bool) -> tuple[Any, Any]:
    """Load the network and its tokenizer."""
    import torch

    from composer_lm.models.hf import adapters
    from composer_lm.models.hf.hub import HubModel, context_of, is_encoder
    from composer_lm.models.probes import can_isolate

    with on_disk(location) as place, ExitStack() as stack:
        if Path(place, DESCRIPTION).exists() and not base:
            return read_classifier(Path(place), trust_remote_code), load_tokenizer(place)
        adapter, hub = None, HubModel(place, trust_remote_code=trust_remote_code)
        if Path(place, ADAPTER_CONFIG).exists() or base:
            adapter, settings = place, adapters.settings(place)
            name, revision = (base, None) if base else (settings.base_model_name_or_path, settings.revision)
            hub = HubModel(name, revision, trust_remote_code)
            hub = stack.enter_context(import_module(HFCausalConfig.builder).in_hf_format(hub))  # it may be a run
        try:
            config = hub.config()
        except InputError as error:
            if adapter or Path(place).exists():
                raise
            raise InputError(f"There is no complete checkpoint in {location}, nor any such folder. {error}") from None
        tokenizer = load_tokenizer(place) if Path(place, "tokenizer.json").exists() else hub.tokenizer()
        context = context_of(config)
        options: dict[str, Any] = {
            "vocab_size": min(vocab_size(tokenizer), config.get_text_config().vocab_size),
            "pretrained_model_name_or_path": hub.location,
            "revision": hub.revision,
            "trust_remote_code": trust_remote_code,
        }
        if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()) and not adapter:
            if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
                raise InputError(f"{location} gives a text a score or several labels. Name one that chooses a label.")
            labels = [config.id2label[number] for number in range(config.num_labels)]
            options |= {"max_seq_len": min(context, tokenizer.model_max_length), "labels": labels, "pooling": "stock"}
            options["text_pairs"] = getattr(config, "text_pairs", None)
            description = registry.models.load("hf_classifier")(**options)
        elif is_encoder(config) and not config.is_decoder and not config.is_encoder_decoder:
            raise InputError(
                f"{location} is an encoder with no classes, so it neither writes nor labels text. "
                f"Train a classifier on it with: composer-lm train classify variables.model={location}"
            )
        else:
            options |= {"max_seq_len": context, "isolate_documents": False, "pretrained_lora_id_or_path": adapter}
            description = HFCausalConfig(**options)
        network = description.start(Origin(tokenizer, torch.float32, 0, corpus=list, once=lambda work: work()))
        if Path(place, ISOLATED).exists() and isinstance(description, HFCausalConfig):
            network.isolates_documents = can_isolate(network)
    return network.eval(), tokenizer
