"""A benchmark's prompts as token ids, tokenized and cut as lm-evaluation-harness does it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from composer_lm.data.benchmarks.examples import GENERATED
from composer_lm.data.benchmarks.prompts import Benchmark
from data_tools.common.errors import InputError
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import ChatTemplate

log = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 256
_SPARE_TOKENS = 10  # that a generated answer may have beyond the longest right one


class Request(NamedTuple):
    """Some ids, of which the last are scored."""

    ids: tuple[int, ...]
    scored: int
    option: int  # counted through the whole benchmark


@dataclass
class Encoded:
    requests: list[Request]
    option_bytes: list[int]  # of each option's continuation
    is_cut: list[bool]  # for each example
    prompts: list[list[int]]  # likewise, if its answer is generated
    max_new_tokens: int = 0


def encode(benchmark: Benchmark, tokenizer: Any, context: int) -> Encoded:
    """Tokenize a benchmark, for a model that reads at most `context` tokens at once."""
    encoded, task = Encoded([], [], [], []), benchmark.task
    context, characters = min(context, task.max_seq_len or context), set[str]()
    for example, options in zip(benchmark.examples, _tokenized(benchmark, tokenizer), strict=True):
        for texts, before, after in options:
            if not after:
                raise InputError(
                    f"{task.dataset_uri}, {example.place}: the model's tokenizer gives {texts[1]!r} no token of its "
                    "own. Remove the example, or end continuation_delimiter with a space."
                )
            characters.update(*texts)
            encoded.requests += _windows(before, after, context, len(encoded.option_bytes))
            encoded.option_bytes.append(len(texts[1].encode()))
        encoded.is_cut.append(any(len(before) + len(after) > context + 1 for _, before, after in options))
        if benchmark.kind == GENERATED:
            encoded.prompts.append(before)
            encoded.max_new_tokens = max(encoded.max_new_tokens, len(after) + _SPARE_TOKENS)
    if encoded.prompts:
        encoded.max_new_tokens = task.generation_kwargs.max_new_tokens or encoded.max_new_tokens
        room = context - encoded.max_new_tokens
        if room < 1 or not task.generation_kwargs.max_new_tokens:  # one long answer must not cut every prompt
            room = max(room, context // 2)
        encoded.is_cut = [
            is_cut or len(ids) > room for is_cut, ids in zip(encoded.is_cut, encoded.prompts, strict=True)
        ]
        encoded.prompts = [ids[-room:] for ids in encoded.prompts]
    _warn(benchmark, encoded, context, _unknown(tokenizer, characters))
    return encoded


def _tokenized(benchmark: Benchmark, tokenizer: Any) -> Iterator[list[tuple[tuple[str, str], list[int], list[int]]]]:
    """For each example's options: the two texts, and their ids. The whole is tokenized, and cut after the context."""
    prompts, bos = benchmark.prompts(), bos_id(tokenizer)
    if benchmark.task.chat:
        prompts = _as_chats(benchmark, tokenizer)
    while some := list(islice(prompts, _EXAMPLES_AT_ONCE)):
        texts = list({text: None for options in some for one, other in options for text in (one, one + other)})
        ids = dict(zip(texts, tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"], strict=True))

        def begun(text: str, ids: dict[str, list[int]] = ids) -> list[int]:
            return [bos, *ids[text]] if bos is not None and ids[text][:1] != [bos] else ids[text]

        for options in some:
            yield [
                ((one, other), begun(one) or [tokenizer.eos_token_id], ids[one + other][len(ids[one]) :])
                for one, other in options
            ]


def _as_chats(benchmark: Benchmark, tokenizer: Any) -> Iterator[list[tuple[str, str]]]:
    if not tokenizer.chat_template:
        raise InputError(f"The model has no chat template to ask {benchmark.label} in. Score it without `chat`.")
    template = ChatTemplate(tokenizer)
    for messages, answers in benchmark.chats():
        asked = template.prompt(messages)
        yield [(asked, answer) for answer in answers]


def _windows(before: list[int], after: list[int], context: int, option: int) -> Iterator[Request]:
    """The beginning of a long text is left out. A continuation that is too long by itself is scored in parts."""
    size = len(after) if len(after) <= context else context // 2
    for start in range(0, len(after), size):
        part = after[start : start + size]
        ids = [*before, *after[max(0, start - context) : start], *part]
        yield Request(tuple(ids[-context - 1 :]), len(part), option)


def _unknown(tokenizer: Any, characters: set[str]) -> list[str]:
    """The characters for which the tokenizer has no token, and which it so leaves out."""
    visible = sorted(character for character in characters if not character.isspace())
    ids = tokenizer(visible, add_special_tokens=False)["input_ids"]
    return [character for character, found in zip(visible, ids, strict=True) if not found]


def _warn(benchmark: Benchmark, encoded: Encoded, context: int, unknown: list[str]) -> None:
    if cut := sum(encoded.is_cut):
        log.warning(
            f"{benchmark.label}: {cut:,} of {len(encoded.is_cut):,} examples do not fit in {context:,} tokens, "
            "so the model does not see their beginnings."
        )
    if unknown:
        log.warning(
            f"{benchmark.label}: the tokenizer has no token for {' '.join(unknown[:20])}, so those characters are left "
            "out, and bits per byte come out too low."
        )
