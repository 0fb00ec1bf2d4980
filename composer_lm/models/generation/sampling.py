"""Choosing the next token of each row from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_tools.common.errors import InputError

_FIRST_CANDIDATES = 256  # for `top_p`, as sorting a whole vocabulary takes longer than a small model's pass


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. Otherwise the temperature applies first, then `top_k`, then `top_p`."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 0:
            raise InputError(f"max_new_tokens is {self.max_new_tokens}. Make it 0 or more.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(
                f"temperature is {self.temperature}. Make it a positive number, or 0 for the likeliest token."
            )
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k is {self.top_k}. Make it 1 or more, or leave it out to keep every token.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(
                f"top_p is {self.top_p}. Make it above 0 and at most 1, or leave it out to keep every token."
            )
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"seed is {self.seed}. Make it 0 or more, and below 2**64.")

    def generator(self, key: Sequence[int]) -> np.random.Generator:
        """The random numbers of the sample with this key. Without a seed, they are new each time."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def choose(self, logits: Tensor, generators: Sequence[np.random.Generator]) -> list[int]:
        """A token for each row of `logits`, drawn with that row's generator."""
        top, likeliest = logits.max(1, keepdim=True)
        if not top.isfinite().all():
            raise InputError("The model's logits are not finite, so it cannot write. Use an earlier checkpoint.")
        if self.temperature == 0:
            return likeliest[:, 0].tolist()
        weights = (logits.float() - top).div_(max(self.temperature, 1e-30)).exp_()
        if self.top_k is not None and self.top_k < weights.size(1):
            kept, tokens = weights.topk(self.top_k)
            weights = torch.zeros_like(weights).scatter_(1, tokens, kept)
        if self.top_p is not None and self.top_p < 1:
            weights = _nucleus(weights, self.top_p)
        return _draw(weights, generators)


def _nucleus(weights: Tensor, share: float) -> Tensor:
    """Keep the largest weights of each row, until they hold this share of its sum."""
    wanted, count = share * weights.sum(1, keepdim=True), _FIRST_CANDIDATES
    while True:
        kept, tokens = weights.topk(min(count, weights.size(1)))
        sums = kept.cumsum(1)
        if count >= weights.size(1) or (sums[:, -1:] >= wanted).all():
            return torch.zeros_like(weights).scatter_(1, tokens, kept * (sums - kept < wanted))
        count *= 16


def _draw(weights: Tensor, generators: Sequence[np.random.Generator]) -> list[int]:
    """Draw a block of the vocabulary, and then a token in it, each as the largest weight over exponential noise.

    That takes few random numbers. One number and a running sum would take fewer, but the rounding of the logits, which
    differs between batches, would then change the token about once in a hundred draws.
    """
    side = math.isqrt(weights.size(1) - 1) + 1
    blocks = F.pad(weights, (0, side * side - weights.size(1))).view(-1, side, side)
    drawn = np.stack([generator.standard_exponential((2, side)) for generator in generators])
    noise = torch.from_numpy(drawn).float().clamp_(min=1e-30).to(weights.device)
    block = (blocks.sum(2) / noise[:, 0]).argmax(1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, 1]).argmax(1)
    return (block * side + within).tolist()
