"""The rows that `generate --input` reads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from data_tools.common.errors import InputError, Unusable
from data_tools.common.records import texts
from data_tools.inputs.corpus import Corpus, read_rows
from data_tools.inputs.dialogue_rows import DialogueReader
from data_tools.inputs.messages import Turn
from data_tools.inputs.options import ROW_FORMATS
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.values import FieldUse, Values, is_blank, normalized

_PROMPTS = ("messages", "conversations", "prompt")  # the first that a row has is read


class PromptRow(NamedTuple):
    place: str
    fields: Values
    prompt: str | list[Turn]
    variables: dict[str, Any]  # of the chat template
    has_answer: bool = False  # whether its chat ended with one, which is left out of `prompt`


def prompt_rows(corpus: Corpus, chat: bool) -> Iterator[PromptRow]:
    """Plain text has one prompt a line. With `chat`, a prompt that is text is a user's turn."""
    for source in corpus.all_files():
        rows: Iterator[Any]
        if source.format not in ("text", *ROW_FORMATS):
            held = "token ids" if source.format == "tokens" else "web pages"
            raise InputError(f"{source.name} holds {held}. Give JSONL, with `prompt` or `messages` in each row.")
        if source.format == "text":
            by_line = replace(corpus, sources={"train": [source]}, options=replace(corpus.options, split_on="lines"))
            lines = ("".join(texts(record)) for _, record in by_line.documents())
            rows = ((f"prompt {number}", {"prompt": line}) for number, line in enumerate(filter(str.strip, lines), 1))
        else:
            rows = read_rows(replace(source, loads_all_columns=True), corpus.options)
        for row in rows:
            if isinstance(row, BadRecord):
                raise InputError(row.message(source.name))
            try:
                yield _prompt_row(f"{source.name}, {row[0]}", row[1], chat)
            except Unusable as error:
                raise InputError(BadRecord(row[0], error.cause, error.fix).message(source.name)) from None


def _prompt_row(place: str, fields: Values, chat: bool) -> PromptRow:
    names = [name for wanted in _PROMPTS for name in fields if normalized(name) == wanted]
    if not names:
        found = ", ".join(repr(name[:40]) for name in list(fields)[:10]) or "none"
        raise Unusable(f"it has neither `prompt` nor `messages`, among {found}", "Name its prompt so")
    name = next((name for name in names if not is_blank(fields[name])), names[-1])
    reader = DialogueReader(FieldUse(), "all" if chat else "none")
    prompt = reader.question(name, fields, is_chat=normalized(name) != "prompt")
    if isinstance(prompt, str):
        return PromptRow(place, fields, prompt, {})
    has_answer = bool(prompt) and prompt[-1]["role"] == "assistant"
    if len(prompt) == has_answer:
        raise Unusable(f"'{name}' has no message to answer")
    return PromptRow(place, fields, prompt[:-1] if has_answer else prompt, reader.variables(fields), has_answer)
