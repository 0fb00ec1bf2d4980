"""The rows that `predict` reads and writes. Every column of the input is in the output too."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, tee
from typing import Any, NamedTuple, TextIO

from data_tools.common.errors import InputError
from data_tools.common.records import Labelled, texts
from data_tools.inputs.corpus import Corpus, read_rows
from data_tools.inputs.fields import RowReading, records_of, text_columns
from data_tools.inputs.options import ROW_FORMATS
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import Source

TEXTS = ("text", "text_pair")
RESULTS = ("label", "probabilities")


class InputRow(NamedTuple):
    texts: list[str]  # one, or a pair
    others: dict[str, Any]  # the other columns, by their names in the output


def input_rows(corpus: Corpus) -> Iterator[InputRow]:
    for source in corpus.all_files():
        if source.format in ROW_FORMATS:
            yield from _table_rows(replace(source, loads_all_columns=True), corpus)
        else:
            records = (record for _, record in replace(corpus, sources={"train": [source]}).documents())
            yield from (InputRow(_texts(record, source), {}) for record in records)


def _table_rows(source: Source, corpus: Corpus) -> Iterator[InputRow]:
    rows, options, reading = read_rows(source, corpus.options), corpus.options, RowReading()
    if (first := next(rows, None)) is None:
        return
    values = {} if isinstance(first, BadRecord) or options.text_field else first[1]
    if pair := text_columns(values, options, source.name, of_pairs=True):
        options = replace(options, text_field=pair[0], text_pair_field=pair[1])
    rows, again = tee(chain([first], rows))
    for record, row in zip(records_of(again, source.name, options, reading), rows, strict=True):
        if isinstance(record, BadRecord):
            raise InputError(record.message(source.name))
        assert not isinstance(row, BadRecord)
        found, values = _texts(record, source), row[1]
        others = {name: value for name, value in values.items() if not reading.use.has_read(name)}
        taken = (*TEXTS[: len(found)], *RESULTS)
        yield InputRow(found, {free_name(name, taken, values): value for name, value in others.items()})


def _texts(record: Any, source: Source) -> list[str]:
    if not isinstance(record, str | Labelled):
        raise InputError(f"The rows of {source.name} are not single texts. Give --text-field.")
    return list(texts(record))


def free_name(name: str, taken: tuple[str, ...], values: Any) -> str:
    """A column such as the true `label` makes way for the result, as `input_label`."""
    if name in taken:
        while name in values:
            name = f"input_{name}"
    return name


def write_jsonl(file: TextIO, rows: Iterable[dict[str, Any]]) -> None:
    file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
