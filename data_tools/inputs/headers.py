"""Finds the header of a CSV file or a spreadsheet, or numbers the columns of one that has none."""

import logging
import reprlib
from collections import Counter
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from data_tools.common.errors import InputError
from data_tools.inputs.fields import no_such_columns, useful_columns
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.source import Source

log = logging.getLogger(__name__)

HEADER_WITHIN = 20  # rows


class Header(NamedTuple):
    line: int  # where it ends
    delimiter: str
    names: list[str]
    is_spaced: bool = False  # whether it is typed as "id, text", so that a space after a delimiter is not in the cell
    is_in_file: bool = True

    @property
    def filled(self) -> int:
        return sum(map(bool, map(str.strip, self.names)))

    def is_filler(self, cells: list[str]) -> bool:
        """Whether a row is empty, or repeats the header where files were concatenated."""
        if len(self.names) == 1:
            return not cells
        if not any(map(str.strip, cells)):
            return True
        return self.is_in_file and [cells[0].lstrip("\ufeff"), *cells[1:]] == self.names


class NoHeader(InputError):
    """No row at the top of a table names a column that can be read."""


def choose_header(rows: list[Header], name: str, source: Source, options: ReadOptions) -> Header:
    """Find the header among a table's first `rows`, as each possible delimiter splits them, the likeliest first."""
    if options.no_header:
        return _numbered(rows, name, options, source.loads_all_columns)
    by_line = sorted(rows, key=lambda row: (row.line, -len(row.names)))
    header = next((row for row in by_line if _used(row.names, source, options)), None)
    if header is None:
        cause, fix = no_such_columns(_typical_rows(rows)[0].names, options)
        otherwise = "add one" if source.loads_all_columns else "add --no-header, and give the columns' numbers"
        raise NoHeader(f"{name}, header: {cause}. {fix}. If there is no header, {otherwise}.")
    used = _used(header.names, source, options)
    if twice := next((each for each in used if header.names.count(each) > 1), None):
        raise InputError(f"{name}, line {header.line}: two columns are named '{twice}'. Rename one.")
    if any(each.strip().isdecimal() for each in used) and not all(each.isdecimal() for each in header.names if each):
        _report(logging.WARNING, f"{name}: line {header.line} is taken for the header. If it is data, add --no-header.")
    elif by_line[0].line < header.line:
        _report(logging.INFO, f"{name}: the header is on line {header.line}, and what is above it is left out.")
    return header


def _numbered(rows: list[Header], name: str, options: ReadOptions, reads_all: bool) -> Header:
    typical, *others = _typical_rows(rows)
    header = typical._replace(line=0, names=[str(n) for n in range(1, len(typical.names) + 1)], is_in_file=False)
    if reads_all:
        return header
    if others:
        both = " or ".join(repr(row.delimiter) for row in (typical, *others))
        raise InputError(f"{name}: the cells may be separated by {both}. Say which with --delimiter.")
    texts = {options.text_field, options.prompt_field, options.messages_field} - {None}
    named = texts | {options.label_field, options.text_pair_field, options.response_field, options.rejected_field}
    if not named <= {*header.names, None} or (not texts and len(header.names) - bool(options.label_field) > 1):
        cells = dict(zip(header.names, typical.names, strict=True))
        columns = ", ".join(f"{number}: {reprlib.repr(cell)}" for number, cell in list(cells.items())[:10])
        raise NoHeader(
            f"{name}: with --no-header the columns are numbered from 1, as in {columns}. Give the numbers, as in "
            f"--text-field {max(cells, key=lambda number: len(cells[number]), default=1)}."
        )
    rows = [row for row in rows if row.delimiter == typical.delimiter]
    titles = list(takewhile(lambda row: row.filled < 2, rows))
    rest = rows[len(titles) :]
    if titles and len(rest) > len(titles) and all(row.filled > 1 for row in rest):
        _report(logging.WARNING, f"{name}: up to line {titles[-1].line} is taken for a title, and is left out.")
        header, rows = header._replace(line=titles[-1].line), rest
    if texts and useful_columns(rows[0].names, ReadOptions()):
        _report(logging.WARNING, f"{name}: the first row looks like a header, and --no-header has it read as data.")
    return header


def _typical_rows(rows: list[Header]) -> list[Header]:
    """The first row of the most common shape, and one for each other delimiter that fits as well.

    A shape of several cells is preferred if most rows have it.
    """
    shapes, totals = Counter((row.delimiter, len(row.names)) for row in rows), Counter(row.delimiter for row in rows)

    def fit(row: Header) -> tuple[bool, float]:
        share = shapes[row.delimiter, len(row.names)] / totals[row.delimiter]
        return len(row.names) > 1 and share >= 0.5, share

    best = max(rows, key=fit, default=Header(0, ",", []))
    others = {row.delimiter: row for row in rows if row.delimiter != best.delimiter and fit(row) == fit(best)}
    return [best, *(row for row in others.values() if fit(row)[0])]


def _used(names: list[str], source: Source, options: ReadOptions) -> list[str]:
    """The columns that will be read. Empty if no record can be made from them."""
    useful = useful_columns(names, options, of_pairs=source.loads_all_columns)
    return list(filter(None, names)) if useful and source.loads_all_columns else useful


@cache  # once, however often the file is read
def _report(level: int, message: str) -> None:
    log.log(level, message)
