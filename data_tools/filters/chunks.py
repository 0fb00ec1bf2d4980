"""The records that have been read, as the work folder holds them, and the verdict on each.

A chunk is a few megabytes of consecutive records. Its table has a row for each, also for those that are dropped.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from data_tools.common.records import LongText, Record, TokenFile, slice_record
from data_tools.common.work import Work
from data_tools.filters.curation import Reason
from data_tools.filters.measures import Measured

# `verdict` is an index into the table's reasons, and `editors` has a bit for each filter that has changed the text.
ROW = np.dtype(
    [("size", "i8"), ("digest", "V16"), ("bytes", "i8"), ("hash", "f8"), ("editors", "u8"), ("verdict", "u2")]
)
KEPT = 0
SELECT = "select"  # the stage of `Selection.reason_to_drop`
BAD: Reason = ("read", "bad")
PIECE_UNITS = 2**22  # the characters or ids in a file of a long record


@dataclass
class Table:
    data: bytearray
    reasons: list[Reason] = field(default_factory=lambda: [("", "")])

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.data, ROW)

    def verdict(self, reason: Reason) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)


class Content(NamedTuple):
    files: list[str]
    places: list[str]
    records: list[Any]  # None for a bad one


class LongRecord(NamedTuple):
    """A chunk's placeholder for a long record, which is saved separately as `Pieces`."""

    size: int
    token_file: str | None


@dataclass(frozen=True)
class Pieces:
    """The `chunks` of a long record, which can be read from any place."""

    work: Work
    name: str
    start: int
    stop: int

    def __call__(self) -> Iterator[Any]:
        for first in range(self.start - self.start % PIECE_UNITS, self.stop, PIECE_UNITS):
            piece = self.work.load(f"{self.name}.{first}.piece")
            piece = piece if isinstance(piece, str) else np.frombuffer(piece, "<u4")
            yield piece[max(self.start - first, 0) : self.stop - first]

    def between(self, start: int, stop: int) -> "Pieces":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))


def saving_pieces(work: Work, name: str, chunks: Iterable[Any]) -> Iterator[Any]:
    """Pass on the chunks of a long text or a token file, and save them as `Pieces` reads them."""
    held: list[Any] = []
    first = size = 0

    def save() -> Any:
        whole = "".join(held) if isinstance(held[0], str) else np.concatenate(held).astype("<u4")
        piece = whole[:PIECE_UNITS]
        work.save(f"{name}.{first}.piece", piece if isinstance(piece, str) else piece.tobytes())
        return whole[PIECE_UNITS:]

    for chunk in chunks:
        yield chunk
        held.append(chunk)
        size += len(chunk)
        while size - first >= PIECE_UNITS:
            held, first = [save()], first + PIECE_UNITS
    if size > first:
        save()


def read_content(work: Work, name: str) -> Content:
    content = work.load(f"{name}.records")
    if content.records and isinstance(long := content.records[0], LongRecord):
        content.records[0] = long_record(work, name, long)
    return content


def long_record(work: Work, name: str, long: LongRecord) -> Record:
    pieces = Pieces(work, name, 0, long.size)
    return TokenFile(long.token_file, pieces) if long.token_file else LongText(pieces)


@dataclass(frozen=True)
class KeptChunk:
    """A chunk, after the decisions that take the whole corpus."""

    name: str
    split: str  # of its input
    table: str  # the name of its final table, which ends where a budget does
    rows: int
    documents: int  # the kept ones. `size` and `bytes` count only these too
    size: int
    bytes: int
    size_before: int  # of the earlier chunks in its split
    is_cut: bool  # whether a budget ends within its last document
    is_long: bool

    @property
    def is_changed(self) -> bool:
        return self.table != f"{self.name}.table"

    def read(self, work: Work) -> tuple[Table, Content]:
        table, content = work.load(self.table), read_content(work, self.name)
        if self.is_cut:
            last = self.rows - 1
            content.records[last] = slice_record(content.records[last], 0, int(table.rows["size"][last]))
        return table, content

    def measured(self, work: Work) -> Iterator[Measured]:
        if not self.documents:
            return iter(())
        table, content = self.read(work)
        is_kept = table.rows["verdict"] == KEPT
        columns = (table.rows[name][is_kept].tolist() for name in ("size", "digest", "bytes", "hash"))
        return map(Measured, repeat(self.split), compress(content.records, is_kept.tolist()), *columns)


def with_line_offset(message: str, file: str, lines: int) -> str:
    """Correct the line number in a message about a span of a file, given the `lines` before that span."""
    if not lines:
        return message
    return re.sub(rf"(?<={re.escape(file)}, line )\d+", lambda number: str(int(number[0]) + lines), message, count=1)
