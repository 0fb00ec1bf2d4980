"""Sampling text from a network, one token at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from composer_lm.models.network import Network
from data_tools.common.errors import InputError
from data_tools.tokenizing.special_tokens import bos_id


def encode_prompt(tokenizer: Any, prompt: str, adds_bos: bool = True) -> list[int]:
    """With the BOS that the tokenizer gives a text. A chat template writes its own."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if unknown := sorted({c for c in set(prompt) if not c.isspace() and not encode(c)}):
        raise InputError(f"The model's tokenizer has no token for {', '.join(map(repr, unknown))}. Reword the prompt.")
    ids, bos = encode(prompt), bos_id(tokenizer) if adds_bos else None
    if bos is not None and ids[:1] != [bos]:
        return [bos, *ids]
    return ids or [tokenizer.eos_token_id]  # in training, every document follows an EOS


def sample(
    network: Network,
    prompt_ids: list[int],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_id: int | None = None,
    bos_id: int | None = None,
) -> Iterator[int]:
    """The tokens that follow the prompt, up to but not including `stop_id`.

    Temperature 0 is greedy. Otherwise the temperature applies first, then `top_k`, then `top_p`. Of a long prompt the
    last `max_seq_len` tokens are read, and whenever the context is full, its later half is read afresh. If the
    prompt begins with `bos_id`, so does whatever is read.
    """
    if not prompt_ids:
        raise InputError("The prompt has no tokens, so there is nothing to continue. Give some text.")
    for token in prompt_ids if stop_id is None else [*prompt_ids, stop_id]:
        if not 0 <= token < network.vocab_size:
            raise InputError(
                f"Token id {token} is outside the model's vocabulary of {network.vocab_size}. "
                "Use the tokenizer that the model was trained with."
            )
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens is {max_new_tokens}. Make it 0 or more.")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature is {temperature}. Make it a positive number, or 0 for the likeliest token.")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k is {top_k}. Make it 1 or more, or leave it out to keep every token.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p is {top_p}. Make it above 0 and at most 1, or leave it out to keep every token.")
    if seed is not None and not 0 <= seed < 2**64:
        raise InputError(f"seed is {seed}. Make it 0 or more, and below 2**64.")

    generator = Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    choose = partial(_choose, temperature=temperature, top_k=top_k, top_p=top_p, generator=generator)
    first = prompt_ids[:1] if bos_id == prompt_ids[0] and network.max_seq_len > 2 else []
    return _continuation(network, list(first), list(prompt_ids[len(first) :]), max_new_tokens, choose, stop_id)


def _continuation(
    network: Network,
    first: list[int],
    text: list[int],
    count: int,
    choose: Callable[[Tensor], int],
    stop_id: int | None,
) -> Iterator[int]:
    context = network.max_seq_len
    cache, room, unread = network.new_cache(), context, [*first, *text[len(first) - context :]]
    for _ in range(count):
        if room == 0:  # going back to half, and not to one less, spreads the cost of re-reading over many tokens
            cache, room, unread = network.new_cache(), context, [*first, *text[-math.ceil(context / 2) :]]
        token = choose(_next_logits(network, unread, cache))
        if token == stop_id:
            return
        yield token
        text.append(token)
        room, unread = room - len(unread), [token]


@torch.no_grad()
def _next_logits(network: Network, tokens: list[int], cache: Any) -> Tensor:
    """Modes are set for each step, since the caller's code runs between the steps and must not inherit them."""
    input_ids = torch.tensor([tokens], device=next(network.parameters()).device)
    if not network.training:
        return network.logits(input_ids, cache)[0, -1]
    try:
        return network.eval().logits(input_ids, cache)[0, -1]
    finally:
        network.train()


def _choose(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.cpu().double(), torch.arange(len(logits))
    if top_k is not None or top_p is not None:
        logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probs = ((logits - logits.max()) / temperature).softmax(0)
    if top_p is not None:
        probs = probs[probs.cumsum(0) - probs < top_p]
    return int(ids[torch.multinomial(probs, 1, generator=generator)])
