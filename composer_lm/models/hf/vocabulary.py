"""Fitting a pretrained model to the tokenizer of the data: checking that it is the model's, or making new rows."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from composer_lm.models.embedding_init.extension import extends
from composer_lm.models.embedding_init.swap import swap_rows
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.hf.hub import HubModel
from composer_lm.models.pretrained import Origin
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import fingerprint, load_tokenizer, rules_fingerprint

log = logging.getLogger(__name__)

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def check_tokenizer(hub: HubModel, adapter: str | None, config: Any, vocab_size: int, tokenizer: Any) -> None:
    folder, rows, owner = Path(hub.location), config.get_text_config().vocab_size, adapter or hub.name
    brings_its_own = adapter and Path(adapter, "tokenizer.json").exists()
    if not brings_its_own and folder.is_dir() and not any(folder.glob("*token*")) and not any(folder.glob("vocab*")):
        log.warning(f"{hub.name} holds no tokenizer, so we cannot check whether the shards were made with its own.")
        if vocab_size > rows:
            raise _another_tokenizer(owner)
        return
    own = load_tokenizer(str(adapter)) if brings_its_own else hub.tokenizer()
    if fingerprint(own) != fingerprint(tokenizer):
        if extends(own, tokenizer):
            added = sorted(tokenizer.get_vocab().keys() - own.get_vocab().keys())
            raise InputError(
                f"The shards were made with another tokenizer than that of {owner}: it has {len(added):,} more tokens, "
                f"such as {added[0]}. Set model.embedding_init=extend, which keeps every trained row."
            )
        raise _another_tokenizer(owner)
    if vocab_size > rows and not brings_its_own:
        raise InputError(f"{hub.name} has fewer embeddings than tokens. Set model.embedding_init=extend.")
    if rules_fingerprint(own) != rules_fingerprint(tokenizer):
        log.warning(
            f"The shards' tokenizer has the vocabulary of {owner}, but cuts text by other rules. The model will be "
            f"trained and exported with those. If that is not meant, convert again with --tokenizer {owner}."
        )


def _another_tokenizer(owner: str) -> InputError:
    return InputError(
        f"The shards were made with another tokenizer than that of {owner}. Convert with --tokenizer {owner}, "
        "or set model.embedding_init to random, mean, zipf, heuristic, focus or wechsel."
    )


def resize(model: Any, size: int) -> None:
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(size, mean_resizing=False)


def swap_embeddings(options: HFCausalConfig, model: Any, old_tokenizer: Any, origin: Origin) -> None:
    def swap() -> tuple[list[torch.Tensor], dict[str, int]]:
        assert options.embedding_init
        old = [rows.detach().float().reshape(len(rows), -1) for rows in _rows(model)]
        settings: dict[str, Any] = {"seed": origin.seed, "focus": options.focus, "wechsel": options.wechsel}
        return swap_rows(options.embedding_init, old, old_tokenizer, origin.tokenizer, corpus=origin.corpus, **settings)

    matrices, counts = origin.once(swap)
    log.info(f"Embeddings by {options.embedding_init}: {', '.join(f'{n:,} {way}' for way, n in counts.items())}.")
    origin.notes["embedding_init"] = counts
    resize(model, max(options.vocab_size, len(matrices[0])))
    for rows, new in zip(_rows(model), matrices, strict=True):
        rows.data[: len(new)] = new.view(-1, *rows.shape[1:])


def take_special_ids(model: Any, tokenizer: Any) -> None:
    ids = {role: getattr(tokenizer, role) for role in SPECIAL_IDS}
    ids = {role: tokenizer.eos_token_id if value is None else value for role, value in ids.items()}
    for config in (model.config, model.config.get_text_config()):
        config.update(ids)
    model.generation_config = GenerationConfig(**ids)


def _rows(model: Any) -> list[torch.Tensor]:
    """Each parameter that has a row for every token, once."""
    head = model.get_output_embeddings()
    return list(dict.fromkeys([model.get_input_embeddings().weight, *head.parameters()]))
