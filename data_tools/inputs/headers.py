"""Finds the header of a CSV file or a spreadsheet, or numbers the columns of one that has none."""

import logging
import reprlib
from collections import Counter
from functools import cache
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

    @property
    def is_spaced(self) -> bool:
        """Whether it is typed as "id, text", in which case a space after a delimiter is not part of the cell."""
        return len(self.names) > 1 and all(name == f" {name.strip()}" for name in self.names[1:])

    def is_filler(self, cells: list[str]) -> bool:
        """Whether a row is empty, or repeats the header where files were concatenated."""
        if len(self.names) == 1:
            return not cells
        return not any(map(str.strip, cells)) or (
            self.line > 0 and [cells[0].lstrip("\ufeff"), *cells[1:]] == self.names
        )


class NoHeader(InputError):
    """No row at the top of a table names a column that can be read."""


def choose_header(rows: list[Header], name: str, source: Source, options: ReadOptions) -> Header:
    """`rows` are the first of the table, as each possible delimiter splits them, the likeliest delimiter first."""
    if options.no_header:
        return _numbered(rows, name, options, source.loads_all_columns)
    by_line = sorted(rows, key=lambda row: (row.line, -len(row.names)))
    header = next((row for row in by_line if _used(row.names, source, options)), None)
    if header is None:
        cause, fix = no_such_columns(_typical_row(rows).names, options)
        raise NoHeader(f"{name}, header: {cause}. {fix}. If there is no header, add --no-header, and give numbers.")
    if twice := next((used for used in _used(header.names, source, options) if header.names.count(used) > 1), None):
        raise InputError(f"{name}, line {header.line}: two columns are named '{twice}'. Rename one.")
    if by_line[0].line < header.line:
        _report_title_rows(name, header.line)
    return header


def _numbered(rows: list[Header], name: str, options: ReadOptions, reads_all: bool) -> Header:
    _, delimiter, cells = _typical_row(rows)
    header = Header(0, delimiter, [str(number) for number in range(1, len(cells) + 1)])
    named = {options.text_field, options.prompt_field, options.messages_field} - {None}
    others = {options.label_field, options.text_pair_field, options.response_field, options.rejected_field} - {None}
    if not (named | others) <= set(header.names) or (
        not (named or reads_all) and len(cells) - bool(options.label_field) > 1
    ):
        columns = ", ".join(f"{number}: {reprlib.repr(cell)}" for number, cell in enumerate(cells[:10], 1))
        raise NoHeader(
            f"{name}: with --no-header the columns are numbered from 1, as in {columns}. Give the numbers, as in "
            f"--text-field {max(header.names, key=lambda number: len(cells[int(number) - 1]), default=1)}."
        )
    if named and any(useful_columns(row.names, ReadOptions()) for row in rows if row.names == cells):
        log.warning(f"{name}: the first row looks like a header, and --no-header has it read as data.")
    return header


def _typical_row(rows: list[Header]) -> Header:
    """The first row of the most common shape. One of several cells is preferred if most rows have that shape."""
    shapes = Counter((row.delimiter, len(row.names)) for row in rows)
    totals = Counter(row.delimiter for row in rows)

    def fit(row: Header) -> tuple[bool, float]:
        share = shapes[row.delimiter, len(row.names)] / totals[row.delimiter]
        return len(row.names) > 1 and share >= 0.5, share

    return max(rows, key=fit, default=Header(0, ",", []))


def _used(names: list[str], source: Source, options: ReadOptions) -> list[str]:
    """The columns that will be read. None if no record can be made from them."""
    useful = useful_columns(names, options, of_pairs=source.loads_all_columns)
    return list(filter(None, names)) if useful and source.loads_all_columns else useful


@cache  # once, however often the file is read
def _report_title_rows(name: str, header_line: int) -> None:
    log.info(f"{name}: the header is on line {header_line}, and what is above it is left out.")
