"""The ids that a model is given to continue, and those at which it stops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from composer_lm.models.network import Network
from data_tools.common.errors import InputError
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import stop_ids


def encode_prompt(tokenizer: Any, prompt: str, adds_bos: bool = True) -> list[int]:
    """With the BOS that the tokenizer gives a text. A chat template writes its own."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if unknown := sorted({c for c in set(prompt) if not c.isspace() and not encode(c)}):
        raise InputError(f"The model's tokenizer has no token for {', '.join(map(repr, unknown))}. Reword the prompt.")
    ids, bos = encode(prompt), bos_id(tokenizer) if adds_bos else None
    if bos is not None and ids[:1] != [bos]:
        return [bos, *ids]
    return ids or [tokenizer.eos_token_id]  # in training, every document follows an EOS


def check_prompt(network: Network, ids: Sequence[int]) -> None:
    if not ids:
        raise InputError("The prompt has no tokens, so there is nothing to continue. Give some text.")
    for token in (min(ids), max(ids)):
        if not 0 <= token < network.vocab_size:
            raise InputError(
                f"Token id {token} is outside the model's vocabulary of {network.vocab_size}. "
                "Use the tokenizer that the model was trained with."
            )


def fit_to_context(text: list[int], context: int, bos: int | None, is_again: bool = False) -> list[int]:
    """The end of a text, as much as fits in the context. If the text begins with `bos`, so does that.

    A text that is read again, because the context is full, keeps only half: that spreads the cost over many tokens.
    """
    first = text[:1] if text[0] == bos and context > 2 else []
    return [*first, *text[len(first) :][-((context + 1) // 2 if is_again else context - len(first)) :]]


def ending_ids(network: Network, tokenizer: Any) -> frozenset[int]:
    """The tokens that end a text. A chat model may end its turn with another one than the tokenizer's EOS."""
    settings = getattr(getattr(network, "model", None), "generation_config", None)
    named = getattr(settings, "eos_token_id", None)
    return frozenset({*stop_ids(tokenizer), *(named if isinstance(named, list) else [named])} - {None})
