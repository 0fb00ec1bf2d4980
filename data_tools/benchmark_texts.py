"""Reads what --decontaminate names: benchmarks in any format of rows, text files, and shards."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.records import texts
from data_tools.common.storage import Store
from data_tools.filters.contamination import Benchmarks, TestText
from data_tools.filters.words import SENTENCE_ENDS
from data_tools.inputs import hub
from data_tools.inputs.corpus import Corpus, read_rows
from data_tools.inputs.decoding import NotText
from data_tools.inputs.options import ROW_FORMATS, ReadOptions
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import Source
from data_tools.inputs.values import Values, normalized
from data_tools.output.inspection import read_documents
from data_tools.output.manifest import FILENAME, SPLITS, Manifest

_QUESTIONS = ("question", "query", "prompt", "instruction", "problem", "goal", "stem", "input")
_COLUMNS = (*_QUESTIONS, "text", "sentence", "context")  # the last three only at a row's top level
_HOW_TO_FIX = "The flags for reading do not apply here, so save it in UTF-8, as JSONL, standard CSV or text."
_LABEL = re.compile(r"\A\s*(question|q)\s*:", re.IGNORECASE)  # LLM Foundry's benchmarks begin with it


def load_benchmarks(names: Sequence[str], scratch: Path) -> Benchmarks:
    short = [PurePosixPath(str(name)).name for name in names]  # for reports, which must not depend on the machine
    found = {
        own if short.count(own) == 1 else str(name): _texts_of(str(name), scratch)
        for own, name in zip(short, names, strict=True)
    }
    try:
        return Benchmarks(found)
    except NotText as error:
        raise InputError(f"--decontaminate: {error.bad.summary(error.file)}. {_HOW_TO_FIX}") from None
    except InputError as error:
        raise InputError(f"--decontaminate: {error}") from None


def _texts_of(name: str, scratch: Path) -> Iterator[TestText]:
    folder, _, last = name.rstrip("/").rpartition("/")
    for shards, splits in ((name, SPLITS), (folder or ".", [last] * (last in SPLITS))):
        if splits and not name.startswith(hub.SCHEME) and (Store(shards) / FILENAME).version():
            for split in filter(Manifest.read(Store(shards)).splits.__contains__, splits):
                yield from (TestText(document["text"], True) for document in read_documents(shards, split))
            return
    named = f"{name}#test" if name.startswith(hub.SCHEME) and "#" not in name else name
    corpus = Corpus.find({"train": [named]}, ReadOptions(), lambda _: False, scratch)
    for file in corpus.all_files():
        yield from _of_rows(file) if file.format in ROW_FORMATS else _of_text(corpus, file)


def _of_rows(file: Source) -> Iterator[TestText]:
    """A table's first row is read as data, which does no harm if it is a header. It may also name the question."""
    names: dict[str, str] | None = None if file.format in ("csv", "tsv", "spreadsheet") else {}
    for row in read_rows(replace(file, loads_all_columns=True), ReadOptions(no_header=True)):
        if isinstance(row, BadRecord):
            raise InputError(f"{row.summary(file.name)}. {_HOW_TO_FIX}")
        if names is None:
            names = dict(islice(((key, cell) for key, cell in row[1].items() if normalized(cell) in _COLUMNS), 1))
        yield from _of_row({names.get(key, key): value for key, value in row[1].items()})


def _of_row(values: Values) -> Iterator[TestText]:
    """Every text of the row. Its questions, or else its longest text, count even if they are short."""
    every, fields = list(_texts_in(values)), {normalized(name): value for name, value in values.items()}
    main = next((fields[name] for name in _COLUMNS if isinstance(fields.get(name), str) and fields[name]), None)
    items = set(_questions_in(values)) or {main or max(every, key=len, default="")}
    return (TestText(_LABEL.sub("", text), text in items) for text in every)


def _texts_in(value: Any) -> Iterator[str]:
    """Every string in a value, apart from a chat's system message, which the training data may well share."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) or (isinstance(value, dict) and value.get("role", value.get("from")) != "system"):
        yield from chain.from_iterable(map(_texts_in, value.values() if isinstance(value, dict) else value))


def _questions_in(value: Any) -> Iterator[str]:
    """The questions at any depth of a value, as a whole benchmark may be one object."""
    if isinstance(value, dict):
        fields = {normalized(name): inner for name, inner in value.items() if isinstance(inner, str) and inner}
        asking = ("content", "value") if fields.get("role", fields.get("from")) in ("user", "human") else _QUESTIONS
        yield from islice((fields[name] for name in asking if name in fields), 1)
    if isinstance(value, dict | list):
        yield from chain.from_iterable(map(_questions_in, value.values() if isinstance(value, dict) else value))


def _of_text(corpus: Corpus, file: Source) -> Iterator[TestText]:
    """The items of a text file: its paragraphs, or their lines where each line is a sentence of its own."""
    if file.format == "tokens":
        raise InputError(f"{file.name} holds token ids. Give its text, or shards with their tokenizer.")
    for _, record in corpus.records(file):
        if isinstance(record, BadRecord):
            raise InputError(f"{record.summary(file.name)}. {_HOW_TO_FIX}")
        for text in texts(record):
            yield TestText(text, False)
            for paragraph in (paragraphs := re.split(r"\n\s*\n", text.strip())):
                lines = paragraph.splitlines()
                sentences = sum(line.rstrip().endswith(SENTENCE_ENDS) for line in lines)
                is_list = len(paragraphs) == 1 or 2 * sentences > len(lines)
                yield from (TestText(item, True) for item in (lines if is_list else [paragraph]))
