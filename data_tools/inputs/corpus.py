"""The read stage: all the inputs of a conversion, as one stream of documents that can be read repeatedly."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from data_tools.common.errors import InputError
from data_tools.common.records import Document, Labelled, Record
from data_tools.inputs.columnar import arrow_rows, parquet_rows
from data_tools.inputs.delimited import delimited_rows
from data_tools.inputs.fields import RowReading, records_of
from data_tools.inputs.finding import Finder
from data_tools.inputs.hub import dataset_rows
from data_tools.inputs.json_rows import json_rows
from data_tools.inputs.mds import mds_rows
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.plain_text import text_records
from data_tools.inputs.rows import BadRecord, Row
from data_tools.inputs.source import Source
from data_tools.inputs.token_files import is_validation, token_file

log = logging.getLogger(__name__)

LISTED_BAD_RECORDS = 1000
_ROW_READERS = {
    "json": json_rows,
    "jsonl": json_rows,
    "csv": delimited_rows,
    "tsv": delimited_rows,
    "parquet": parquet_rows,
    "arrow": arrow_rows,
    "mds": mds_rows,
    "hf": dataset_rows,
}


def read_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    return _ROW_READERS[source.format](source, options)


@dataclass
class Corpus:
    sources: dict[str, list[Source]]  # by split, train first
    options: ReadOptions
    skipped_files: int
    bad_records: list[str] = field(default_factory=list)  # from the latest pass, as is `bad_count`
    bad_count: int = 0
    extra: frozenset[str] = frozenset()  # the files of labelled training inputs after the first
    reading: RowReading = field(default_factory=RowReading)

    @classmethod
    def find(
        cls, inputs: Mapping[str, Sequence[str]], options: ReadOptions, is_output: Callable[[Path], bool], scratch: Path
    ) -> "Corpus":
        """List the inputs of each split. `scratch` takes copies of what cannot be read twice, so it must stay."""
        finder = Finder(options, is_output, scratch)
        sources: dict[str, list[Source]] = {"train": [], "val": []}
        extra: set[str] = set()
        if options.label_field and len(inputs["train"]) > 1:
            later = Finder(options, is_output, scratch).find(inputs["train"][1:], "train")
            extra = {source.identity for source in later}
        for split, names in inputs.items():
            for source in finder.find(names, split):
                sources.setdefault("val" if split == "train" and is_validation(source) else split, []).append(source)
        options.check_they_apply({source.format for files in sources.values() for source in files})
        if options.include and not finder.saw_folder:
            raise InputError("--include chooses among the files of a folder, and no input is one. Leave it out.")

        held_out = {source.identity: source for split in sources if split != "train" for source in sources[split]}
        sources["train"] = _without(sources["train"], set(held_out))
        sources["val"] = list({source.identity: source for source in sources["val"]}.values())
        taken = {source.identity for files in sources.values() for source in files}
        skipped = [source.name for source in finder.skipped if source.identity not in taken]
        if skipped:
            log.warning(
                f"Files skipped, as hidden or not chosen by their names: {len(skipped):,} ({_some(skipped)}). "
                "--include chooses others."
            )
        sources = {split: files for split, files in sources.items() if files}
        return cls(sources, options, len(skipped), extra=frozenset(extra))

    @property
    def splits(self) -> list[str]:
        return list(self.sources)

    @property
    def size(self) -> int:
        """Bytes as they are stored, or 0 if a streamed dataset leaves that unknown."""
        sources = [source for files in self.sources.values() for source in files]
        return 0 if any(source.format == "hf" for source in sources) else sum(source.size for source in sources)

    def describe(self, split: str) -> str:
        return _some([source.name for source in self.sources.get(split, [])])

    def documents(self, on_read: Callable[[int], object] | None = None) -> Iterator[Document]:
        """Read every document, empty ones too. `on_read` is called with counts of bytes that add up to `size`."""
        self.bad_records, self.bad_count = [], 0
        for split, sources in self.sources.items():
            for source in sources:
                meter = _Meter(source.size, on_read)
                for record in self._records(replace(source, on_read=meter.advance)):
                    if isinstance(record, BadRecord):
                        self._skip(source, record)
                    elif isinstance(record, Labelled) and split == "train" and source.identity in self.extra:
                        yield Document(split, replace(record, is_extra=True))
                    else:
                        yield Document(split, record)
                meter.advance(source.size)

    def _records(self, source: Source) -> Iterator[Record | BadRecord]:
        if source.format == "text":
            return text_records(source, self.options)
        if source.format == "tokens":
            return iter([token_file(source, self.options)])
        rows = read_rows(source, self.options)
        rows = map(self._renamed, rows) if source.identity in self.extra else rows
        return records_of(rows, source.name, self.options, self.reading)

    def _renamed(self, row: Row | BadRecord) -> Row | BadRecord:
        """Rename the `text` and `label` columns of generated rows to the names that the first input uses."""
        if isinstance(row, BadRecord) or set(row[1]) != {"text", "label"}:
            return row
        (place, values), options = row, self.options
        return place, {options.text_field or "text": values["text"], str(options.label_field): values["label"]}

    def _skip(self, source: Source, bad: BadRecord) -> None:
        message = f"{source.name}, {bad.place}: {bad.cause}"
        if not self.options.skip_bad:
            raise InputError(f"{message}. {bad.mend}, or pass --skip-bad to leave out such records.")
        self.bad_count += 1
        if len(self.bad_records) < LISTED_BAD_RECORDS:
            self.bad_records.append(message)


@dataclass
class _Meter:
    """Reports each byte of a file once, though a reader may go back or stop short."""

    left: int
    on_read: Callable[[int], object] | None

    def advance(self, count: int) -> None:
        count = min(count, self.left)
        self.left -= count
        if count and self.on_read:
            self.on_read(count)


def _without(sources: list[Source], held_out: set[str]) -> list[Source]:
    """Drop held-out files, so that `corpus/ --val corpus/val.txt` does not train on its validation text."""
    kept = [source for source in sources if source.identity not in held_out]
    if not kept:
        raise InputError("Every input is for validation or testing, which leaves none to train on. Give others.")
    if len(kept) < len(sources):
        log.info(f"Files left out of training, as --val or --test names them too: {len(sources) - len(kept):,}")
    return kept


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
