"""Has the workers screen the parts of a corpus, as far as they are needed, and gathers their reports."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.progress import byte_progress
from data_tools.common.workers import Pool, Workers
from data_tools.filters.chunks import KeptChunk, with_line_offset
from data_tools.filters.findings import Findings
from data_tools.filters.screening import Amount, Report, Screener
from data_tools.inputs.corpus import LISTED_BAD_RECORDS, Corpus
from data_tools.inputs.parts import Part, parts_of

_EVERYTHING = Amount()
_GROWTH = 1.5  # of what is read, while a budget is not yet reached
_TASKS_AHEAD = 32  # for each worker, so that one long part does not leave the others idle
_COMPRESSION = 3  # an estimate of the bytes of text in one stored byte


class CorpusReader:
    def __init__(self, corpus: Corpus, screener: Screener, workers: Workers) -> None:
        self._screener, self._workers, self._is_sized = screener, workers, corpus.size > 0
        parts = parts_of(corpus)
        self._training_parts = [part for part in parts if part.split == "train"]
        self._held_out_parts = [part for part in parts if part.split != "train"]
        self._training: list[Report] = []
        self._held_out: list[Report] = []
        self._kept, self.is_exhausted = Amount(), False
        self._spans: dict[str, tuple[str, int]] = {}  # by chunk: its file, and the lines of that before its part

    @property
    def reports(self) -> list[Report]:
        return self._training + self._held_out

    @property
    def lines_before(self) -> dict[str, int]:
        return {name: lines for name, (_, lines) in self._spans.items()}

    def read(self, wanted: Amount) -> None:
        """Read the training input until screening has kept what is `wanted`, and the other inputs whole."""
        if not self._held_out:
            self._held_out, _ = self._screen(self._held_out_parts, _EVERYTHING)
        if not (self.is_exhausted or self._kept.reaches(wanted)):
            self._training, self._kept = self._screen(self._training_parts, wanted)
            self.is_exhausted = not self._kept.reaches(wanted) or bool(self._training[-1].error)

    def read_more(self) -> bool:
        """Read further into the training input. Returns False if it was exhausted already."""
        had_more = not self.is_exhausted
        self.read(Amount(bytes=self._kept.bytes * _GROWTH + 1))
        return had_more

    def raise_any_error(self) -> None:
        """Raise the error that stopped the reading. It was held back, since one past the end of a budget is ignored."""
        if error := self._training[-1].error:
            raise InputError(error)

    def bad_records(self, chunks: list[KeptChunk]) -> list[str]:
        listed = (text for chunk, report in self._with_reports(chunks) for row, text in report.bad if row < chunk.rows)
        return list(listed)[:LISTED_BAD_RECORDS]

    def findings(self, chunks: list[KeptChunk]) -> dict[str, Findings]:
        """The findings by split. A chunk that has lost documents is inspected again, unless it had no findings."""
        nothing, by_split = Findings(kinds={"text"}), dict[str, Findings]()
        pairs = [(chunk, report) for chunk, report in self._with_reports(chunks) if chunk.documents]
        stale = [chunk for chunk, report in pairs if chunk.is_changed and report.found != nothing]
        with self._workers.pool(self._screener, len(stale)) as pool:
            anew = dict(zip(stale, pool.map(Screener.findings, stale), strict=True))
        for chunk, report in pairs:
            found = Findings()
            found.add(anew.get(chunk, report.found))
            found.first_places = {name: self._offset(place, report) for name, place in found.first_places.items()}
            by_split.setdefault(chunk.split, Findings()).add(found)
        return by_split

    def _with_reports(self, chunks: list[KeptChunk]) -> list[tuple[KeptChunk, Report]]:
        by_name = {report.name: report for report in self.reports}
        return [(chunk, by_name[chunk.name]) for chunk in chunks]

    def _screen(self, parts: list[Part], wanted: Amount) -> tuple[list[Report], Amount]:
        taken, kept, lines, listed = list[Report](), Amount(), 0, 0
        with closing(self._screened(parts, wanted)) as screened:
            for part, report in screened:
                if part.span:
                    lines = lines if part.span.start else 0
                    self._spans[report.name] = part.sources[0].name, lines
                    lines += report.lines
                report.error = self._offset(report.error, report)
                report.bad = [
                    (row, self._offset(text, report)) for row, text in report.bad if listed < LISTED_BAD_RECORDS
                ]
                if report.error and wanted == _EVERYTHING:
                    raise InputError(report.error)
                taken.append(report)
                kept, listed = kept.plus(report.kept), listed + len(report.bad)
                if report.error or kept.reaches(wanted):
                    break
        return taken, kept

    def _offset(self, message: str, report: Report) -> str:
        """The message with its line counted from the start of the file, and not of the chunk's span."""
        return with_line_offset(message, *self._spans.get(report.name, ("", 0)))

    def _screened(self, parts: list[Part], wanted: Amount) -> Generator[tuple[Part, Report], None, None]:
        """The reports in order. Under a budget, tasks are started gradually, so that little is read beyond its end."""
        is_all = wanted == _EVERYTHING
        turns = [self._turns(part, len(parts)) if is_all else 1 for part in parts]
        total = sum(part.size for part in parts) if is_all and self._is_sized else 0
        waiting, running = deque(zip(parts, turns, strict=True)), deque[tuple[Part, list[Any]]]()
        with byte_progress("Reading", total) as advance, self._workers.pool(self._screener, sum(turns)) as pool:
            try:
                for done in range(len(parts)):
                    ahead = _TASKS_AHEAD * pool.width if is_all else min(done, pool.width)
                    while waiting and len(running) <= ahead:
                        running.append(_start(pool, *waiting.popleft(), wanted, advance))
                    part, futures = running.popleft()
                    reports = {report.number: report for future in futures for report in future.result()}
                    advance(part.size if pool.width else 0)
                    yield from ((part, reports[number]) for number in range(len(reports)))
            finally:
                pool.abandon([future for _, futures in running for future in futures], may_wait=not is_all)

    def _turns(self, part: Part, parts: int) -> int:
        """How many tasks share a part. Reading costs little beside curation, so idle workers all read a large file."""
        if not self._screener.curation or part.span or len(part.sources) > 1:
            return 1
        return min(-(-self._workers.count // parts), 1 + _COMPRESSION * part.size // part.most)


def _start(pool: Pool, part: Part, turns: int, wanted: Amount, advance: Callable[[int], object]) -> tuple[Part, list]:
    on_read = None if pool.width else advance
    return part, [pool.submit(Screener.screen, part, wanted, turn, turns, on_read) for turn in range(turns)]
