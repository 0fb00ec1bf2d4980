"""Running a model over one benchmark, a part at a time, with each example on one rank."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from composer_lm.data.benchmarks.packing import Pass, pack
from composer_lm.data.benchmarks.prompts import Benchmark
from composer_lm.data.benchmarks.requests import encode
from composer_lm.distributed.collectives import Ranks
from composer_lm.evals.benchmarks.answers import end_of
from composer_lm.evals.benchmarks.scores import Outcome
from composer_lm.models.generation.batched import Generator, Request
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.generation.text import Decoder
from composer_lm.models.network import Network
from composer_lm.models.ops.attention import branching
from composer_lm.models.ops.head_loss import chunk_positions
from composer_lm.models.ops.matmul import faster_products
from composer_lm.models.probes import can_branch
from data_tools.tokenizing.templates import stop_ids

T = TypeVar("T")

_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}
_ANSWERS_AT_ONCE = 64


class Scoring:
    """All ranks call `score_part` for each of the `parts` in turn, and then `outcome`.

    Under FSDP they must make equally many passes, so a rank with nothing left repeats the first, which does not count.
    """

    _outcome: Outcome | None = None

    def __init__(
        self, benchmark: Benchmark, network: Network, tokenizer: Any, ranks: Ranks, device: str, most_tokens: int | None
    ) -> None:
        self.benchmark, self.network, self.ranks, self.device = benchmark, network, ranks, device
        self.encoded = encoded = encode(benchmark, tokenizer, network.max_seq_len)
        usual = _PASS_TOKENS.get(device, _PASS_TOKENS["cpu"])
        limits = min(usual, most_tokens or usual), chunk_positions(network.vocab_size, device)
        rows = benchmark.task.batch_size or usual
        self._passes = cache(lambda may_branch: pack(encoded.requests, network.max_seq_len, may_branch, *limits, rows))
        answer_parts = math.ceil(len(encoded.prompts) / (benchmark.task.batch_size or _ANSWERS_AT_ONCE))
        self.parts = math.ceil(max(len(self._passes(True)), answer_parts) / ranks.world.size)
        self._decoder = Decoder(tokenizer, stop_ids(tokenizer) if encoded.prompts else [])

    @torch.no_grad()
    def score_part(self, part: int) -> None:
        if not part:
            self._begin()
        passes = self._passes(self._branches)
        with faster_products():
            for number in self._turns(part, len(passes)):
                self._score(passes[number or 0], counts=number is not None)
        if self.encoded.prompts:
            rank, size = self.ranks.world.rank, self.ranks.world.size
            self._answer(range(part * size + rank, len(self.encoded.prompts), self.parts * size))

    def outcome(self) -> Outcome:
        if self._outcome is None:
            sums, texts = zip(*self.ranks.each(lambda: (self._sums, self._texts)), strict=True)
            every_text = {number: text for some in texts for number, text in some.items()}
            log_likelihoods, misses = np.sum(sums, axis=0)
            self._outcome = Outcome(self.benchmark, self.encoded, log_likelihoods, misses, every_text)
        return self._outcome

    def _begin(self) -> None:
        self._sums = np.zeros((2, len(self.encoded.option_bytes)))  # each option's log-likelihood, and its misses
        self._texts: dict[int, str] = {}
        self._outcome = None
        # Tried each time, since weights that are still zero would hide a leak.
        self._branches = not self.ranks.any(not can_branch(self.network, self.device))[0]
        self._generator = Generator(self.network, self._decoder.ending_ids, ranks=self.ranks)

    def _turns(self, part: int, count: int) -> Iterator[int | None]:
        """Which of `count` pieces of work this rank does in a part. None where only other ranks have one."""
        rank, size = self.ranks.world.rank, self.ranks.world.size
        for first in range(part * size, count, self.parts * size):
            yield first + rank if first + rank < count else None

    def _score(self, batch: Pass, counts: bool) -> None:
        ids, positions, places, place_of, targets = (
            torch.from_numpy(array).to(self.device)
            for array in (batch.input_ids, batch.positions, batch.places, batch.place_of, batch.targets)
        )
        with branching() if self._branches else nullcontext():
            logits = self.network.logits_at(ids, places, positions if self._branches else None).float()
        if counts:
            log_probs, is_missed = logits.log_softmax(1)[place_of, targets], logits.max(1).indices[place_of] != targets
            for sums, values in zip(self._sums, (log_probs, is_missed), strict=True):
                np.add.at(sums, batch.options, values.cpu().numpy())

    def _answer(self, numbers: range) -> None:
        """The greedy answers to some of the prompts."""
        prompts, decoder = [self.encoded.prompts[number] for number in numbers], self._decoder

        def is_done(number: int, tokens: list[int]) -> bool:
            return end_of(decoder.text(prompts[number], tokens), self.benchmark) is not None

        greedy = Sampling(self.encoded.max_new_tokens, temperature=0)
        completions = self._generator.complete(list(map(Request, prompts)), greedy, is_done)
        for number, prompt, completion in zip(numbers, prompts, completions, strict=True):
            text = decoder.text(prompt, completion.tokens)
            self._texts[number] = text[: end_of(text, self.benchmark)]
