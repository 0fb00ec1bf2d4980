"""Reads a benchmark's file, in LLM Foundry's formats or those of BLiMP and GSM8K, into examples of one form."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from composer_lm.recipe.benchmarks import IclTask, Kind
from data_tools.common.errors import InputError, Unusable
from data_tools.common.storage import Store
from data_tools.inputs.decoding import NotText
from data_tools.inputs.json_rows import json_rows
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import Source
from data_tools.inputs.values import Values, normalized

GENERATED: Kind = "generation_task_with_answers"
MOST_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class Example:
    options: tuple[tuple[str, str], ...]  # each a context and its continuation
    gold: int = 0
    aliases: tuple[str, ...] = ()  # other generated answers that are right
    reasoning: str = ""  # what comes before a generated answer
    category: str = ""
    place: str = ""  # as in "line 3"


def read_examples(task: IclTask) -> tuple[Kind, list[Example]]:
    """The kind of benchmark, and all its examples. The first bad one is refused, with its line."""
    uri, kind, examples = task.dataset_uri, task.icl_task_type, []
    if uri.startswith(("hf://", "http://", "https://")):
        raise InputError(f"{uri} is not a file or an object in a store. Save it as JSONL, and name that.")
    if not Store(uri).version():
        raise InputError(f"There is no benchmark file {uri}. Correct the path, which is from the working folder.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Source(uri if Store(uri).is_remote else str(Store(uri).path), "jsonl", 0, Path(scratch))
        try:
            for row in json_rows(source, ReadOptions()):
                if isinstance(row, BadRecord):
                    raise NotText(source, row)
                place, values = row[0], {normalized(name): value for name, value in row[1].items()}
                kind = kind or _kind_of(values)
                category = _text(values, "category") if task.has_categories else ""
                examples.append(replace(_READERS[kind](values), category=category, place=place))
                if len(examples) > MOST_EXAMPLES:
                    raise Unusable(f"the file is over the limit of {MOST_EXAMPLES:,} examples", "Split it")
        except NotText as error:
            fix = (
                "Save the file as UTF-8" if "--encoding" in error.bad.mend else "Write each example as one JSON object"
            )
            raise InputError(f"{uri}, {error.bad.place}: {error.bad.cause}. {fix}.") from None
        except Unusable as error:
            raise InputError(f"{uri}, {place}: {error.cause}. {error.fix}.") from None
    if not (kind and examples):
        raise InputError(f"{uri} has no examples. Write one JSON object on each line.")
    return kind, examples


def _kind_of(values: Values) -> Kind:
    signs: dict[str, Kind] = {"choices": "multiple_choice", "context_options": "schema"}
    signs |= {"sentence_good": "minimal_pairs", "continuation": "language_modeling", "answer": GENERATED}
    for name, kind in signs.items():
        if name in values:
            return kind
    raise Unusable(
        f"its fields ({', '.join(list(values)[:20])}) are of no kind of benchmark",
        "Give query, choices and gold; context_options, continuation and gold; context and continuation; "
        "sentence_good and sentence_bad; or context and answer",
    )


def _multiple_choice(values: Values) -> Example:
    query = _text(values, "query", may_be_empty=True)
    return _with_gold(values, [(query, choice) for choice in _texts(values, "choices", least=2)])


def _schema(values: Values) -> Example:
    ending = _text(values, "continuation")
    return _with_gold(values, [(context, ending) for context in _texts(values, "context_options", least=2)])


def _language_modeling(values: Values) -> Example:
    return Example(((_text(values, "context", may_be_empty=True), _text(values, "continuation")),))


def _minimal_pair(values: Values) -> Example:
    """The good sentence comes second, so that a tie does not count as right."""
    return Example((("", _text(values, "sentence_bad")), ("", _text(values, "sentence_good"))), gold=1)


def _generated(values: Values) -> Example:
    is_bare = "question" in values and "context" not in values
    context = f"Question: {_text(values, 'question')}" if is_bare else _text(values, "context")
    reasoning, _, answer = _text(values, "answer").rpartition("\n#### ")
    _checked(answer, "the answer after ####")
    if values.get("chain_of_thought"):
        reasoning = _text(values, "chain_of_thought")
    aliases = _texts(values, "aliases", least=1) if values.get("aliases") else ()
    return Example(((context, answer),), aliases=tuple(aliases), reasoning=reasoning)


def _with_gold(values: Values, options: list[tuple[str, str]]) -> Example:
    gold, numbers = _field(values, "gold"), range(len(options))
    if (written := str(gold).strip().removesuffix(".0")) not in map(str, numbers):
        raise Unusable(f"'gold' is {gold!r}", f"Give the number of the right option, from 0 to {numbers[-1]}")
    return Example(tuple(options), int(written))


def _field(values: Values, name: str) -> object:
    if values.get(name) is None:
        raise Unusable(f"it has no '{name}'", "Add that, or remove the example")
    return values[name]


def _text(values: Values, name: str, may_be_empty: bool = False) -> str:
    return _checked(_field(values, name), f"'{name}'", may_be_empty)


def _texts(values: Values, name: str, least: int) -> list[str]:
    if not (isinstance(texts := _field(values, name), list) and len(texts) >= least):
        raise Unusable(f"'{name}' is not a list of {least} or more texts", 'Write it as ["...", "..."]')
    return [_checked(text, f"one of '{name}'") for text in texts]


def _checked(value: object, what: str, may_be_empty: bool = False) -> str:
    if type(value) not in (str, int, float) or value != value:
        raise Unusable(f"{what} is not text", "Write it in quotation marks")
    if not (may_be_empty or str(value).strip()):
        raise Unusable(f"{what} is empty", "Fill it in, or remove the example")
    if any("\ud800" <= character <= "\udfff" for character in ("" if str(value).isascii() else str(value))):
        raise Unusable(f"{what} holds half a surrogate pair")
    return str(value)


_READERS: dict[Kind, Callable[[Values], Example]] = {
    "multiple_choice": _multiple_choice,
    "schema": _schema,
    "language_modeling": _language_modeling,
    "minimal_pairs": _minimal_pair,
    GENERATED: _generated,
}
