"""A worker's first task: it reads a part of the corpus, judges each document by itself, and saves both as chunks."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_tools.common.errors import InputError, Unusable
from data_tools.common.records import LongText, Record, TokenFile
from data_tools.common.work import Work, key_of
from data_tools.filters.chunks import (
    BAD,
    KEPT,
    ROW,
    SELECT,
    Content,
    KeptChunk,
    LongRecord,
    Table,
    long_record,
    saving_pieces,
)
from data_tools.filters.curation import Curation, Reason
from data_tools.filters.findings import Findings, Inspect
from data_tools.filters.measures import Measured, measure
from data_tools.filters.selection import Selection
from data_tools.filters.specs import FilterFailed
from data_tools.inputs.choosing import Choices
from data_tools.inputs.corpus import LISTED_BAD_RECORDS, Corpus
from data_tools.inputs.parts import Group, Part, read_groups
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.values import FieldUse

_NO_DOCUMENT = Measured("", "", 0, bytes(16), 0, 0.0)


class Amount(NamedTuple):
    documents: float = 0
    size: float = 0
    bytes: float = 0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(*map(sum, zip(self, other, strict=True)))

    def reaches(self, wanted: "Amount") -> bool:
        """Whether it meets any one of the non-zero amounts that are `wanted`."""
        return any(have >= want > 0 for have, want in zip(self, wanted, strict=True))


@dataclass
class Report:
    """All that the coordinator learns of a chunk. It holds no document."""

    name: str
    number: int  # within its part
    split: str
    is_last: bool  # of its part
    error: str  # the error that stopped the reading after its records
    found: Findings
    kept: Amount = field(default_factory=Amount)
    is_long: bool = False
    bad: list[tuple[int, str]] = field(default_factory=list)  # the first bad records, each after its row
    lines: int = 0  # of its part, if that is a span and ends here
    use: FieldUse = field(default_factory=FieldUse)
    choices: Choices = field(default_factory=Choices)


@dataclass(frozen=True)
class Screener:
    corpus: Corpus  # without its sources, which each part brings
    selection: Selection
    curation: Curation
    inspect: Inspect | None
    with_alphabet: bool
    work: Work
    key: str  # of all the settings that decide a chunk's content

    def screen(
        self, part: Part, wanted: Amount, turn: int, turns: int, on_read: Callable[[int], object] | None
    ) -> list[Report]:
        """Report on the part's chunks until they hold what is `wanted`. One that is saved is not made again.

        A part that cannot be divided may be read by several tasks, which take `turns` to screen its chunks.
        """
        files = [(each.name, each.format, each.size, each.version, each.span) for each in part.sources]
        key, reports, kept = key_of(self.key, part.split, part.most, files), list[Report](), Amount()
        while report := self.work.find(f"{key}-{len(reports)}.report"):
            reports.append(report)
            if report.is_last or (kept := kept.plus(report.kept)).reaches(wanted):
                return reports
        saved, use = len(reports), FieldUse()
        corpus = replace(self.corpus, reading=replace(self.corpus.reading, use=use), choices=Choices())
        within = part.sources[0].scratch  # the coordinator's, which outlasts a worker that is ended
        with tempfile.TemporaryDirectory(prefix="composer-lm-", dir=within if within.is_dir() else None) as scratch:
            sources = tuple(replace(each, scratch=Path(scratch), span=deepcopy(each.span)) for each in part.sources)
            part = replace(part, sources=sources)
            for number, group in enumerate(read_groups(corpus, part, on_read)):
                choices, name = corpus.choices.take(), f"{key}-{number}"
                if number < saved or number % turns != turn:
                    continue
                if not (turns > 1 and (report := self.work.find(f"{name}.report"))):
                    report = Report(name, number, part.split, group.is_last, group.error, Findings(self.with_alphabet))
                    report.use, report.choices = deepcopy(use), choices
                    report.lines = part.span.lines if part.span and group.is_last else 0
                    _Chunk(self, report).screen(group)
                reports.append(report)
                if report.error or (kept := kept.plus(report.kept)).reaches(wanted):
                    break
        return reports

    def findings(self, chunk: KeptChunk) -> Findings:
        """Inspect a chunk again, because it has lost documents since it was screened."""
        found, (table, content) = Findings(self.with_alphabet), chunk.read(self.work)
        for verdict, file, place, record in zip(table.rows["verdict"].tolist(), *content, strict=False):
            if verdict == KEPT:
                self.see(record, file, place, found)
        return found

    def see(self, record: Record, file: str, place: str, found: Findings) -> None:
        if self.inspect:
            self.inspect(record, file, place, found)
        found.see(record)


class _Chunk:
    """The screening of one group of records. It stops at the first error, and keeps the records before that."""

    def __init__(self, screener: Screener, report: Report) -> None:
        self._screener, self._report, self._work = screener, report, screener.work
        self._curation = screener.curation or None
        self._documents: list[Measured] = []
        self._reasons: list[Reason | None] = []
        self._editors: dict[int, int] = {}
        self._bad: dict[int, BadRecord] = {}

    def screen(self, group: Group) -> None:
        for file, place, record in group.entries:
            try:
                self._add(record, place)
            except InputError as error:
                self._report.error = f"{file}, {place}: {error}" if isinstance(error, FilterFailed) else str(error)
                break
            if self._bad and not self._screener.corpus.options.skip_bad:
                break
        bands = self._compare()
        self._inspect(group)
        self._save(group, bands)

    def _add(self, record: Record | BadRecord, place: str) -> None:
        document, reason, row = _NO_DOCUMENT, None, len(self._documents)
        try:
            if isinstance(record, BadRecord):
                self._bad[row], reason = record, BAD
            else:
                document, reason = self._judge(record, row)
        except Unusable as error:
            self._bad[row], reason = BadRecord(place, error.cause, error.fix), BAD
        self._documents.append(document)
        self._reasons.append(reason)

    def _judge(self, record: Record, row: int) -> tuple[Measured, Reason | None]:
        split, curation = self._report.split, self._curation
        if curation and split == "train":
            curation.check_it_applies(record)
        is_long = not isinstance(record, str) and isinstance(record, LongText | TokenFile)
        document = self._measure_long(record) if is_long else measure(split, record)
        if why := self._screener.selection.reason_to_drop(document):
            return document, (SELECT, why)
        if not (curation and curation.filters and split == "train"):
            return document, None
        record, reason, editors = curation.filter(record)
        if editors:
            self._editors[row] = editors
        return document if record is document.record else measure(split, record), reason

    def _measure_long(self, record: Any) -> Measured:
        name, self._report.is_long = self._report.name, True
        document = measure(
            self._report.split, replace(record, chunks=lambda: saving_pieces(self._work, name, record.chunks()))
        )
        self._long = LongRecord(document.size, getattr(record, "name", None))
        return document._replace(record=long_record(self._work, name, self._long))

    def _compare(self) -> np.ndarray | None:
        """Drop the documents that overlap a benchmark, and return the MinHash bands of every row."""
        if not self._curation:
            return None
        rows = [row for row, reason in enumerate(self._reasons) if not reason]
        records = ["" if self._report.is_long else self._documents[row].record for row in rows]
        reasons, some = self._curation.compare(records, self._report.split == "train")
        for row, reason in zip(rows, reasons, strict=True):
            self._reasons[row] = reason
        if not self._curation.finds_near_copies:
            return None
        bands = np.zeros((len(self._reasons), some.shape[1]), some.dtype)
        bands[rows] = some
        return bands

    def _inspect(self, group: Group) -> None:
        report, see, skips_bad = self._report, self._screener.see, self._screener.corpus.options.skip_bad
        for row, ((file, place, _), document, reason) in enumerate(
            zip(group.entries, self._documents, self._reasons, strict=False)
        ):
            try:
                if not reason:
                    see(document.record, file, place, report.found)
            except Unusable as error:
                self._bad[row], self._reasons[row] = BadRecord(place, error.cause, error.fix), BAD
            if row in self._bad:
                if not skips_bad:
                    report.error = self._bad[row].refusal(file)
                    del self._documents[row:]
                    return
                if len(report.bad) < LISTED_BAD_RECORDS:
                    report.bad.append((row, self._bad[row].summary(file)))

    def _save(self, group: Group, bands: np.ndarray | None) -> None:
        """Save the chunk. Its report goes last, and not after an error, which may be fixed before the next run."""
        report, documents = self._report, self._documents
        table = Table(bytearray(len(documents) * ROW.itemsize))
        rows = table.rows
        for index, column in enumerate(("size", "digest", "bytes", "hash"), start=2):
            rows[column] = [document[index] for document in documents]
        for row, reason in enumerate(self._reasons[: len(rows)]):
            if reason:
                rows["verdict"][row] = table.verdict(reason)
            if row in self._editors:
                rows["editors"][row] = self._editors[row]
        kept = rows[rows["verdict"] == KEPT]
        report.kept = Amount(len(kept), int(kept["size"].sum()), int(kept["bytes"].sum()))
        files, places = [file for file, _, _ in group.entries], [place for _, place, _ in group.entries]
        records = [self._long if report.is_long else document.record for document in documents]
        self._work.save(f"{report.name}.records", Content(files, places, records))
        self._work.save(f"{report.name}.table", table)
        if bands is not None:
            self._work.save(f"{report.name}.bands", bands[: len(rows)][rows["verdict"] == KEPT].T.tobytes())
        if not report.error:
            self._work.save(f"{report.name}.report", report)
