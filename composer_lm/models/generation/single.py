"""Generating one sequence, token by token, with the network's own cache. That works for every network."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile

import torch
from torch import Generator, Tensor

from composer_lm.models.generation.prompts import check_prompt, fit_to_context
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.network import Network, evaluating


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
    check_prompt(network, prompt_ids if stop_id is None or not prompt_ids else [*prompt_ids, stop_id])
    sampling, generator = Sampling(max_new_tokens, temperature, top_k, top_p, seed), Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    tokens = continuation(network, prompt_ids, partial(_choose, sampling, generator), bos_id)
    return takewhile(lambda token: token != stop_id, islice(tokens, max_new_tokens))


def continuation(
    network: Network, prompt: list[int], choose: Callable[[Tensor], int], bos: int | None
) -> Iterator[int]:
    """The endless stream of tokens that follow the prompt. Each takes one forward pass."""
    text, context, device = list(prompt), network.max_seq_len, next(network.parameters()).device
    cache, room, unread = network.new_cache(), context, fit_to_context(text, context, bos)
    while True:
        if room == 0:
            cache, room, unread = network.new_cache(), context, fit_to_context(text, context, bos, is_again=True)
        with evaluating(network):  # for each step, as the caller's code runs between them and must not inherit that
            token = choose(network.logits(torch.tensor([unread], device=device), cache)[0, -1])
        yield token
        text.append(token)
        room, unread = room - len(unread), [token]


def _choose(sampling: Sampling, generator: Generator, logits: Tensor) -> int:
    """Slower than `Sampling.choose`, but a seed gives the text that it gave in the first release."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.cpu().double(), torch.arange(len(logits))
    if sampling.top_k is not None or sampling.top_p is not None:
        logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probs = ((logits - logits.max()) / sampling.temperature).softmax(0)
    if sampling.top_p is not None:
        probs = probs[probs.cumsum(0) - probs < sampling.top_p]
    return int(ids[torch.multinomial(probs, 1, generator=generator)])
