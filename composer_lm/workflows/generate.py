"""`generate`: continue a prompt."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.tasks.choice import require_task
from data_tools.common.errors import InputError
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import ChatTemplate, stop_ids


def generate(
    model: str,
    prompt: str,
    which: str | None = None,
    *,
    chat: bool = False,
    base: str | None = None,
    trust_remote_code: bool = False,
    **sampling: Any,
) -> Iterator[str]:
    """The prompt, then its continuation in pieces as they come. `sampling` holds the arguments of `sample`."""
    trained = load_writer(model, which=which, base=base, trust_remote_code=trust_remote_code)

    from composer_lm.models.generation import encode_prompt, sample

    tokenizer = trained.tokenizer
    if chat:
        if not tokenizer.chat_template:
            raise InputError("The model's tokenizer has no chat template. Leave --chat out.")
        template = ChatTemplate(tokenizer)
        prompt = template.render(next(template.forms([{"role": "user", "content": prompt}])), {}, awaits_response=True)
    ids, stops = encode_prompt(tokenizer, prompt, adds_bos=not chat), _stop_ids(trained)
    sampled = sample(trained.network, list(ids), bos_id=bos_id(tokenizer), **sampling)
    tokens = takewhile(lambda token: token not in stops, sampled)
    shown = len(tokenizer.decode(ids))
    yield "" if chat else prompt
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # or the rest of a character is still to come
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]


def _stop_ids(trained: Trained) -> set[int]:
    """A chat model may end its turn with another token than the tokenizer's EOS."""
    settings = getattr(getattr(trained.network, "model", None), "generation_config", None)
    named = getattr(settings, "eos_token_id", None)
    return {*stop_ids(trained.tokenizer), *(named if isinstance(named, list) else [named])} - {None}


def load_writer(model: str, **loading: Any) -> Trained:
    """A causal model, on the fastest device."""
    trained = load_model(model, **loading)
    require_task(trained.network, "causal_lm", f"{model} is a classifier, which writes no text. Use `predict`.")

    from composer_lm.distributed.devices import fastest_device

    trained.network.to(fastest_device())
    return trained
