"""Reads what --decontaminate names: benchmarks in any format of rows, text files, and shards."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from data_tools.common.errors import InputError
from data_tools.common.records import strings_in, texts
from data_tools.common.storage import Store
from data_tools.filters.contamination import Benchmarks, TestText
from data_tools.inputs import hub
from data_tools.inputs.corpus import Corpus, read_rows
from data_tools.inputs.headers import NoHeader
from data_tools.inputs.options import ROW_FORMATS, ReadOptions
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import Source
from data_tools.inputs.values import Values, normalized
from data_tools.output.inspection import read_documents
from data_tools.output.manifest import FILENAME, SPLITS, Manifest

log = logging.getLogger(__name__)

_QUESTIONS = ("question", "query", "prompt", "instruction", "problem", "goal", "text", "sentence", "context")
_LABEL = re.compile(r"\A\s*(question|q)\s*:", re.IGNORECASE)  # which LLM Foundry's benchmarks add


def load_benchmarks(names: Sequence[str], scratch: Path) -> Benchmarks:
    short = [PurePosixPath(str(name)).name for name in names]  # for reports, which must not depend on the machine
    found = {
        own if short.count(own) == 1 else str(name): _texts_of(str(name), scratch)
        for own, name in zip(short, names, strict=True)
    }
    try:
        return Benchmarks(found)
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
    for source in (source for sources in corpus.sources.values() for source in sources):
        for file in corpus.files(source):
            yield from _of_rows(file) if file.format in ROW_FORMATS else _of_text(corpus, file)


def _of_rows(file: Source, no_header: bool = False) -> Iterator[TestText]:
    try:
        for row in read_rows(replace(file, loads_all_columns=True), ReadOptions(no_header=no_header)):
            if isinstance(row, BadRecord):
                raise InputError(row.message(file.name))
            yield from _of_row(row[1])
    except NoHeader:  # one with unknown names is read as one more row, which does no harm
        yield from _of_rows(file, no_header=True)


def _of_row(values: Values) -> Iterator[TestText]:
    """Every text of the row. Its question, or else its longest text, counts even if it is short."""
    fields = {normalized(name): list(strings_in(value)) for name, value in values.items()}
    every = [text for found in fields.values() for text in found]
    asked = next((fields[name] for name in _QUESTIONS if fields.get(name)), every)
    question = max(asked, key=len, default="")
    return (TestText(_LABEL.sub("", text), text is question) for text in every)


def _of_text(corpus: Corpus, file: Source) -> Iterator[TestText]:
    """The items of a text are its paragraphs or, if it has only one, its lines."""
    if file.format == "tokens":
        raise InputError(f"{file.name} holds token ids. Give its text, or shards with their tokenizer.")
    for _, record in corpus.records(file):
        if isinstance(record, BadRecord):
            raise InputError(record.message(file.name))
        for text in texts(record):
            paragraphs = re.split(r"\n\s*\n", text.strip())
            yield TestText(text, False)
            yield from (TestText(item, True) for item in (paragraphs if len(paragraphs) > 1 else text.splitlines()))
