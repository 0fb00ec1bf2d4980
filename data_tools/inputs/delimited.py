"""Reads CSV and TSV files, as spreadsheets save them."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from data_tools.common.errors import InputError
from data_tools.inputs.decoding import TextFile
from data_tools.inputs.fields import no_such_columns, useful_columns
from data_tools.inputs.options import ReadOptions, unescape
from data_tools.inputs.rows import MAX_RECORD_BYTES, BadRecord, Row
from data_tools.inputs.source import Source

log = logging.getLogger(__name__)

_HEADER_WITHIN = 20  # rows


class _Header(NamedTuple):
    line: int  # where it ends
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether it is typed as "id, text", in which case a space after a delimiter is not part of the cell."""
        return len(self.names) > 1 and all(name == f" {name.strip()}" for name in self.names[1:])


def delimited_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    file = TextFile.of(source, options.encoding)
    if not file.head.strip():
        return
    header = _find_header(file, options)
    with file.open() as text:
        lines = (line.replace("\r\n", "\n") for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""))
        reader = _reader(
            islice(lines, header.line, None), header.delimiter, options, strict=True, skipinitialspace=header.is_spaced
        )
        while True:
            place = f"line {header.line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                fix = "Fix its quotation marks (--no-quotes treats them all as text)"
                yield BadRecord(place, f"it is not valid CSV ({error})".replace("\t", "\\t"), fix)
                continue
            if cells is None:
                return
            if any(cells[len(header.names) :]):
                cause = f"it has {len(cells)} cells, and the header has {len(header.names)}"
                fix = f"Quote the cells that hold {header.delimiter!r}, name another --delimiter"
                yield BadRecord(place, cause, fix)
            elif not _is_filler(cells, header):
                yield place, dict(zip(header.names, cells, strict=False))


def _is_filler(cells: list[str], header: _Header) -> bool:
    """Whether a row is empty, or repeats the header where files were concatenated."""
    if len(header.names) == 1:
        return not cells
    return not any(map(str.strip, cells)) or [cells[0].lstrip("\ufeff"), *cells[1:]] == header.names


def _reader(lines: Iterable[str], delimiter: str, options: ReadOptions, **dialect: Any) -> Any:
    quoting: Any = csv.QUOTE_NONE if options.no_quotes else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **dialect)


def _find_header(file: TextFile, options: ReadOptions) -> _Header:
    """The first row that names a column we can use, split by the delimiter that gives it the most cells."""
    with file.open(metered=False) as text:
        head = text.read(2**16)
    if options.delimiter:
        delimiters = unescape(options.delimiter)
    elif declared := re.match(r'"?sep=([^\r\n"])', head):  # Excel's own hint
        delimiters = declared[1]
    else:
        delimiters = "\t,;|" if file.source.format == "tsv" else ",;\t|"
    rows = [row for delimiter in delimiters for row in _first_rows(head, delimiter, options)]
    rows.sort(key=lambda row: (row.line, -len(row.names)))
    header = next((row for row in rows if _used(row.names, file.source, options)), None)
    if header is None:
        names = max(rows, key=lambda row: len(row.names)).names if rows else []
        cause, fix = no_such_columns(names, options)
        raise InputError(f"{file.source.name}, header: {cause}. {fix}. If the file has no header, add one.")
    if twice := next(
        (name for name in _used(header.names, file.source, options) if header.names.count(name) > 1), None
    ):
        raise InputError(f"{file.source.name}, line {header.line}: two columns are named '{twice}'. Rename one.")
    if rows[0].line < header.line:
        _report_title_rows(file.source.name, header.line)
    return header


def _used(names: list[str], source: Source, options: ReadOptions) -> list[str]:
    """The columns that will be read. None if no record can be made from them."""
    useful = useful_columns(names, options, of_pairs=source.loads_all_columns)
    return list(filter(None, names)) if useful and source.loads_all_columns else useful


def _first_rows(head: str, delimiter: str, options: ReadOptions) -> Iterator[_Header]:
    reader = _reader(io.StringIO(head, newline="\n"), delimiter, options)
    with suppress(csv.Error):
        for cells in islice(filter(any, reader), _HEADER_WITHIN):
            yield _Header(reader.line_num, delimiter, cells)


@cache  # once, and not on each pass
def _report_title_rows(name: str, header_line: int) -> None:
    log.info(f"{name}: the header is on line {header_line}, and what is above it is left out.")
