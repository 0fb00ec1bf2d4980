"""`generate`: continue a prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.tasks.choice import require_task
from data_tools.common.errors import InputError
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import ChatTemplate


def generate(
    model: str,
    prompt: str,
    which: str | None = None,
    *,
    chat: bool = False,
    base: str | None = None,
    trust_remote_code: bool = False,
    stop: Sequence[str] = (),
    **sampling: Any,
) -> Iterator[str]:
    """The prompt, then its continuation in pieces as they come. `sampling` holds the arguments of `sample`."""
    trained = load_writer(model, which=which, base=base, trust_remote_code=trust_remote_code)

    from composer_lm.models.generation import encode_prompt

    if chat:
        if not trained.tokenizer.chat_template:
            raise InputError("The model's tokenizer has no chat template. Leave --chat out.")
        prompt = ChatTemplate(trained.tokenizer).prompt([{"role": "user", "content": prompt}])
    pieces = stream(trained, encode_prompt(trained.tokenizer, prompt, adds_bos=not chat), stop, **sampling)
    yield "" if chat else prompt
    yield from pieces


def stream(trained: Trained, prompt: list[int], stop: Sequence[str], **sampling: Any) -> Iterator[str]:
    """The text that follows these ids, in pieces."""
    from composer_lm.models.generation.prompts import ending_ids
    from composer_lm.models.generation.single import sample
    from composer_lm.models.generation.text import Decoder

    network, tokenizer = trained.network, trained.tokenizer
    decoder = Decoder(tokenizer, ending_ids(network, tokenizer), stop)
    return decoder.stream(prompt, sample(network, prompt, bos_id=bos_id(tokenizer), **sampling))


def load_writer(model: str, **loading: Any) -> Trained:
    """A causal model, on the fastest device."""
    trained = load_model(model, **loading)
    require_task(trained.network, "causal_lm", f"{model} is a classifier, which writes no text. Use `predict`.")

    from composer_lm.distributed.devices import fastest_device

    trained.network.to(fastest_device())
    return trained
