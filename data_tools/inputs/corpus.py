"""The read stage: all the inputs of a conversion, as one stream of documents that can be read repeatedly."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from data_tools.common.errors import InputError
from data_tools.common.records import Document, Labelled, Record
from data_tools.inputs.archives import files_in
from data_tools.inputs.choosing import Choices, Chooser, patterns_in
from data_tools.inputs.columnar import arrow_rows, parquet_rows
from data_tools.inputs.delimited import delimited_rows
from data_tools.inputs.fields import RowReading, placed_records
from data_tools.inputs.finding import Finder
from data_tools.inputs.formats import ARCHIVES, DESCRIPTIONS, recognise
from data_tools.inputs.hub import dataset_rows
from data_tools.inputs.json_rows import json_rows
from data_tools.inputs.mds import mds_rows
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.plain_text import text_records_with_lines
from data_tools.inputs.rows import BadRecord, Row
from data_tools.inputs.source import Source
from data_tools.inputs.spreadsheets import spreadsheet_rows
from data_tools.inputs.token_files import is_validation, token_file
from data_tools.inputs.web_pages import crawled_pages, html_page

log = logging.getLogger(__name__)

LISTED_BAD_RECORDS = 1000
_TEXT_FORMATS = ("text", "json", "jsonl", "csv", "tsv", "html")
_ROW_READERS = {
    "json": json_rows,
    "jsonl": json_rows,
    "csv": delimited_rows,
    "tsv": delimited_rows,
    "spreadsheet": spreadsheet_rows,
    "parquet": parquet_rows,
    "arrow": arrow_rows,
    "mds": mds_rows,
    "hf": dataset_rows,
}

Entry = tuple[str, str, Record | BadRecord]  # a file's name, a place in it, and what is there


def read_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    return _ROW_READERS[source.format](source, options)


@dataclass
class Corpus:
    sources: dict[str, list[Source]]  # by split, train first
    options: ReadOptions
    skipped_files: int  # without those in archives
    bad_records: list[str] = field(default_factory=list)  # from the latest call of `documents`, as is `bad_count`
    bad_count: int = 0
    extra: frozenset[str] = frozenset()  # the files of labelled training inputs after the first
    reading: RowReading = field(default_factory=RowReading)
    choices: Choices = field(default_factory=Choices)  # filled while files are found, and read

    @classmethod
    def find(
        cls,
        inputs: Mapping[str, Sequence[str]],
        options: ReadOptions,
        is_output: Callable[[Path], bool],
        scratch: Path,
        as_first_release: bool = False,
    ) -> "Corpus":
        """List the inputs of each split. `scratch` takes copies of what cannot be read twice, so it must stay."""
        new_finder = partial(Finder, options, is_output, scratch, as_first_release=as_first_release)
        finder = new_finder()
        sources: dict[str, list[Source]] = {"train": [], "val": []}
        extra: set[str] = set()
        if options.label_field and len(inputs["train"]) > 1:
            extra = {source.identity for source in new_finder().find(inputs["train"][1:], "train")}
        for split, names in inputs.items():
            for source in finder.find(names, split):
                sources.setdefault("val" if split == "train" and is_validation(source) else split, []).append(source)
        formats = Counter(source.format for files in sources.values() for source in files)
        if formats.keys().isdisjoint(ARCHIVES):  # or else only reading them will tell
            options.check_they_apply(formats)
            if options.include and not finder.saw_folder:
                raise InputError("--include chooses among the files of a folder, and no input is one. Leave it out.")
        if len(formats) > 1:
            counts = ", ".join(f"{count:,} {format}" for format, count in formats.most_common())
            log.info(f"Files to read: {counts}{'. --format text would keep the markup of HTML' * ('html' in formats)}")

        held_out = {source.identity: source for split in sources if split != "train" for source in sources[split]}
        if held_out:
            sources["train"] = _without(sources["train"], set(held_out))
        sources["val"] = list({source.identity: source for source in sources["val"]}.values())
        taken = {source.identity for files in sources.values() for source in files} if finder.skipped else set()
        skipped = [source.name for source in finder.skipped if source.identity not in taken]
        _report_skipped("Files skipped", skipped, len(skipped))
        sources = {split: files for split, files in sources.items() if files}
        return cls(sources, options, len(skipped), extra=frozenset(extra), choices=finder.chooser.choices)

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

    def all_files(self) -> Iterator[Source]:
        """Every file, also those in archives. At the end it warns, once, of what else the archives hold."""
        skipped, chooser = self.choices.skipped, Chooser(self.options, Choices())
        for source in chain.from_iterable(self.sources.values()):
            yield from files_in(source, chooser)
        if not skipped:
            self.choices.add(chooser.choices)
            _report_skipped("Files skipped in archives", self.choices.skipped_names, self.choices.skipped)

    def documents(self, on_read: Callable[[int], object] | None = None) -> Iterator[Document]:
        """Read every document, empty ones too. `on_read` is called with counts of bytes that add up to `size`."""
        self.bad_records, self.bad_count = [], 0
        for split, sources in self.sources.items():
            for source in sources:
                for file, _, record in self.entries(split, source, on_read):
                    if not isinstance(record, BadRecord):
                        yield Document(split, record)
                    elif not self.options.skip_bad:
                        raise InputError(record.refusal(file))
                    else:
                        self.bad_count += 1
                        if self.bad_count <= LISTED_BAD_RECORDS:
                            self.bad_records.append(record.summary(file))

    def entries(self, split: str, source: Source, on_read: Callable[[int], object] | None = None) -> Iterator[Entry]:
        meter = _Meter(source.stored_bytes, on_read)
        is_extra = bool(self.extra) and source.identity in self.extra
        metered = replace(source, on_read=meter.advance) if on_read else source
        for file in files_in(metered, Chooser(self.options, self.choices)):
            for place, record in self.records(file, is_extra):
                if is_extra and split == "train" and isinstance(record, Labelled):
                    record = replace(record, is_extra=True)
                yield file.name, place, record
        meter.advance(source.size)

    def records(self, file: Source, is_extra: bool = False) -> Iterator[tuple[str, Record | BadRecord]]:
        """The place and the record of everything in a file that is not an archive."""
        options = self.options
        if file.format not in _ROW_READERS and options.label_field:
            options.check_they_apply([file.format])
        if file.format in _TEXT_FORMATS and not (options.format or file.span):
            file = replace(file, known_head=file.head())  # its reader needs it too, to find the encoding
            if found := recognise(file.head()):
                cause = f"it is {DESCRIPTIONS.get(found, found)}, in spite of its name"
                return iter([("line 1", BadRecord("line 1", cause, "Correct its suffix, save it as text"))])
        if file.format == "text":
            return ((f"line {line}", record) for line, record in text_records_with_lines(file, options))
        if file.format == "html":
            return iter([html_page(file, options)])
        if file.format == "warc":
            return crawled_pages(file, options, self.choices)
        if file.format == "tokens":
            return iter([("byte 1", token_file(file, options))])
        rows = read_rows(file, options)
        rows = map(self._renamed, rows) if is_extra else rows
        if file.format == "spreadsheet":  # each sheet has its own columns
            sheets = groupby(rows, lambda row: row[0].rpartition(" ")[0])
            return chain.from_iterable(placed_records(sheet, file.name, options, self.reading) for _, sheet in sheets)
        whole = read_rows(replace(file, span=None), options) if file.span else ()
        return placed_records(rows, file.name, options, self.reading, whole)

    def report_choices(self, is_complete: bool = True) -> None:
        """Report what was not read. If the reading `is_complete`, refuse a flag that applied to no file."""
        choices = self.choices
        _report_skipped("Files skipped in archives", choices.skipped_names, choices.skipped)
        if choices.other_responses:
            log.info(f"Crawled responses left out, as they failed or are no HTML or text: {choices.other_responses:,}")
        try:
            self.options.check_they_apply(choices.formats)
        except InputError as error:
            if is_complete:
                raise
            log.warning(f"As far as the budget goes, {error}")
        for pattern in patterns_in(self.options.exclude) if is_complete else ():
            if pattern not in choices.used_patterns:
                log.warning(f"--exclude '{pattern}' matches no file.")

    def _renamed(self, row: Row | BadRecord) -> Row | BadRecord:
        """Rename the `text` and `label` columns of generated rows to the names that the first input uses."""
        if isinstance(row, BadRecord) or set(row[1]) != {"text", "label"}:
            return row
        (place, values), options = row, self.options
        return place, {options.text_field or "text": values["text"], str(options.label_field): values["label"]}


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


def _report_skipped(title: str, names: list[str], count: int) -> None:
    if count:
        log.warning(
            f"{title}, as hidden or not chosen by their names: {count:,} ({_some(names, count)}). "
            "--include chooses others."
        )


def _some(names: list[str], count: int = 0) -> str:
    more = (count or len(names)) - 3
    return ", ".join(names[:3]) + (f" and {more:,} more" if more > 0 else "")
