"""Generating many sequences at once."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from composer_lm.distributed.collectives import Ranks
from composer_lm.models.generation.cache import BatchCache
from composer_lm.models.generation.prompts import check_prompt, fit_to_context
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.generation.single import continuation
from composer_lm.models.network import Network, evaluating
from composer_lm.models.ops.matmul import faster_products
from composer_lm.models.probes import FAILURES, agree, random_documents

log = logging.getLogger(__name__)


class _Limits(NamedTuple):
    """Fixed, and not taken from the free memory, so that a resumed run forms the same batches and rounds alike."""

    sequences: int
    cache_bytes: int
    prompt_tokens: int  # in one pass


_CPU, _GPU = _Limits(256, 2**30, 2048), _Limits(512, 2**32, 8192)


class Request(NamedTuple):
    prompt: list[int]
    key: tuple[int, ...] = ()  # with the seed, it alone decides the sample's random numbers
    max_new_tokens: int | None = None  # in place of the sampling's


class Completion(NamedTuple):
    tokens: list[int]  # with the token that ended it, if one did
    is_ended: bool  # by such a token or by `is_done`, and not by its length


@dataclass
class _Sequence:
    prompt: list[int]
    unread: list[int]  # what the next batch reads of it
    generator: np.random.Generator
    most: int
    tokens: list[int] = field(default_factory=list)
    is_ended: bool = False

    @property
    def left(self) -> int:
        return 0 if self.is_ended else self.most - len(self.tokens)


class Generator:
    """Continues prompts of any lengths. Equal prompts are read once, and a sequence that ends leaves its batch.

    A sharded network needs its `ranks`, which must all call `complete` at the same point, with or without requests.
    """

    def __init__(
        self,
        network: Network,
        ending_ids: Collection[int] = (),
        bos_id: int | None = None,
        ranks: Ranks | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.network, self.ending_ids, self.bos_id, self.batch_size = network, ending_ids, bos_id, batch_size
        self.ranks = ranks if isinstance(network, FSDPModule) else None

    def complete(
        self, requests: Sequence[Request], sampling: Sampling, is_done: Callable[[int, list[int]], bool] | None = None
    ) -> list[Completion]:
        """`is_done` gets a request's number and its tokens so far. A long text is read as `sample` reads it."""
        sequences, context = [], self.network.max_seq_len
        for prompt, key, most in requests:
            check_prompt(self.network, prompt)
            unread = fit_to_context(prompt, context, self.bos_id)
            most = sampling.max_new_tokens if most is None else most
            sequences.append(_Sequence(prompt, unread, sampling.generator(key), most))
        numbers = {id(sequence): number for number, sequence in enumerate(sequences)}

        def add(sequence: _Sequence, token: int) -> None:
            sequence.tokens.append(token)
            number = numbers[id(sequence)]
            sequence.is_ended = token in self.ending_ids or bool(is_done and is_done(number, sequence.tokens))

        with evaluating(self.network), torch.compiler.set_stance("force_eager"):
            write = self._in_batches if self._bytes_per_token else self._one_by_one
            write([sequence for sequence in sequences if sequence.left], sampling, add)
            while self.ranks and self.ranks.any(False)[0]:  # FSDP gathers weights only if all ranks make a pass
                self.network.logits(torch.zeros(1, 1, dtype=torch.long, device=self._device))
        return [Completion(sequence.tokens, sequence.is_ended) for sequence in sequences]

    def _before_pass(self) -> None:
        if self.ranks:
            self.ranks.any(True)

    def _one_by_one(
        self, sequences: list[_Sequence], sampling: Sampling, add: Callable[[_Sequence, int], None]
    ) -> None:
        def choose(sequence: _Sequence, logits: Tensor) -> int:
            return sampling.choose(logits[None], [sequence.generator])[0]

        for sequence in sequences:
            tokens = continuation(self.network, sequence.prompt, partial(choose, sequence), self.bos_id)
            while sequence.left:
                self._before_pass()
                add(sequence, next(tokens))

    def _in_batches(
        self, sequences: list[_Sequence], sampling: Sampling, add: Callable[[_Sequence, int], None]
    ) -> None:
        context = self.network.max_seq_len
        waiting = deque(sorted(sequences, key=lambda sequence: (-len(sequence.unread), sequence.unread)))
        while waiting:
            batch = self._next_batch(waiting)
            cache = BatchCache(self.network, [len(each.unread) for each in batch], max(map(self._steps, batch)))
            with faster_products():
                logits = self._read_prompts(cache, batch)
            while batch:
                tokens, staying = sampling.choose(logits, [sequence.generator for sequence in batch]), []
                for number, (sequence, token) in enumerate(zip(batch, tokens, strict=True)):
                    add(sequence, token)
                    if sequence.left and cache.end - cache.starts[number] < context:
                        staying.append(number)
                    elif sequence.left:
                        sequence.unread = fit_to_context(
                            sequence.prompt + sequence.tokens, context, self.bos_id, is_again=True
                        )
                        waiting.append(sequence)
                if batch := [batch[number] for number in cache.keep(staying)]:
                    self._before_pass()
                    with faster_products():
                        logits = cache.step([sequence.tokens[-1] for sequence in batch])
            del cache  # before the next one is allocated

    def _steps(self, sequence: _Sequence) -> int:
        """The most tokens that one batch adds to it."""
        return min(sequence.left - 1, self.network.max_seq_len - len(sequence.unread))

    def _next_batch(self, waiting: deque[_Sequence]) -> list[_Sequence]:
        batch: list[_Sequence] = []
        longest = steps = 0
        while waiting and len(batch) < (self.batch_size or self._limits.sequences):
            longest, steps = max(longest, len(waiting[0].unread)), max(steps, self._steps(waiting[0]))
            size = (len(batch) + 1) * (longest + steps) * self._bytes_per_token
            if batch and not self.batch_size and size > self._limits.cache_bytes:
                break
            batch.append(waiting.popleft())
        return batch

    def _read_prompts(self, cache: BatchCache, batch: list[_Sequence]) -> Tensor:
        sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, sequence in enumerate(batch):
            sharing[tuple(sequence.unread)].append(number)
        logits = []
        for prompts in _passes(list(sharing), self._limits.prompt_tokens):
            self._before_pass()
            logits.append(cache.read_prompts(list(map(list, prompts)), [sharing[prompt] for prompt in prompts]))
        places = {prompt: place for place, prompt in enumerate(sharing)}
        return torch.cat(logits)[[places[tuple(sequence.unread)] for sequence in batch]]

    @property
    def _device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def _limits(self) -> _Limits:
        return _GPU if self._device.type == "cuda" else _CPU

    @cached_property
    def _bytes_per_token(self) -> int:
        """What the cache holds of each token; 0 if this network cannot use it."""
        size = _try_cache(self.network)
        if self.ranks.any(not size)[0] if self.ranks else not size:
            log.warning("This architecture cannot generate in batches, so it writes one sequence at a time.")
            self.network.new_cache()  # which may try its own in some passes, and all ranks must make those together
            return 0
        return size


def _passes(prompts: list[tuple[int, ...]], most_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    start = tokens = 0
    for number, prompt in enumerate(prompts):
        if tokens and tokens + len(prompt) > most_tokens:
            yield prompts[start:number]
            start, tokens = number, 0
        tokens += len(prompt)
    yield prompts[start:]


def _try_cache(network: Network) -> int:
    """Two prompts of unlike length, continued past every window, must have the logits of each text as a whole."""
    if network.isolation_obstacle() or network.max_seq_len < 4:
        return 0
    with network.narrow_windows() as widest:
        length = min(widest + 8, network.max_seq_len)
        ids, steps = random_documents(network, length)[0].to(next(network.parameters()).device), min(3, length - 3)
        lengths = [length - steps, (length - steps) // 2]
        whole = torch.stack([row[n - 1 : n + steps] for row, n in zip(network.logits(ids), lengths, strict=True)], 1)
        texts, cache = ids.tolist(), BatchCache(network, lengths, steps)
        try:
            logits = [cache.read_prompts([text[:n] for text, n in zip(texts, lengths, strict=True)], [[0], [1]])]
            for step in range(steps):
                logits.append(cache.step([text[n + step] for text, n in zip(texts, lengths, strict=True)]))
        except FAILURES:
            return 0
    return cache.bytes_per_token if agree(whole, torch.stack(logits)) else 0
