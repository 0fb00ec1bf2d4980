"""Batched generation beside transformers' `generate`, in one process: tokens a second, and whether the texts agree.

python -m benchmarks.generation_speed [--model NAME] [--repeats N]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import hardware
from composer_lm.models.generation.batched import Generator, Request
from composer_lm.models.generation.sampling import Sampling
from composer_lm.workflows.generate import load_writer

Texts = list[list[int]]
_NEW_TOKENS = 64
# Each case's prompts, their shortest and longest length, and the samples of each. One sample is greedy.
_CASES = {"32 prompts": (32, 8, 48, 1), "8 samples of 4 long prompts": (4, 384, 512, 8)}


def theirs(model: Any, prompts: Texts, samples: int) -> Texts:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    drawing = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {"do_sample": False}
    options = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0, **drawing}
    return model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()


def ours(network: Any, prompts: Texts, samples: int) -> Texts:
    requests = [Request(prompt, (row, copy)) for row, prompt in enumerate(prompts) for copy in range(samples)]
    sampling = Sampling(_NEW_TOKENS, temperature=float(samples > 1), seed=0)
    return [completion.tokens for completion in Generator(network).complete(requests, sampling)]


def rate(write: Callable[[], Texts]) -> float:
    started = time.perf_counter()
    return sum(map(len, write())) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    trained, chance = load_writer(args.model), random.Random(0)
    plain = AutoModelForCausalLM.from_pretrained(args.model).to(next(trained.network.parameters()).device)
    text = trained.tokenizer.encode(" ".join(" ".join(topics.values()).split())[:100_000], verbose=False)
    print(f"{args.model} on {hardware()}, {_NEW_TOKENS} new tokens each")
    for name, (count, shortest, longest, samples) in _CASES.items():
        starts = [chance.randrange(len(text) - longest) for _ in range(count)]
        prompts = [text[start : start + chance.randint(shortest, longest)] for start in starts]
        writers = partial(theirs, plain, prompts), partial(ours, trained.network, prompts)
        same = sum(one == other for one, other in zip(*(write(1) for write in writers), strict=True))
        rates = [[rate(partial(write, samples)) for write in writers] for _ in range(args.repeats)]
        their_rate, our_rate = map(statistics.median, zip(*rates, strict=True))
        print(
            f"{name}: transformers {their_rate:.0f} tokens/s, composer-lm {our_rate:.0f}, which is "
            f"{our_rate / their_rate:.2f} times. The greedy text is the same for {same} of {count}."
        )


if __name__ == "__main__":
    main()
