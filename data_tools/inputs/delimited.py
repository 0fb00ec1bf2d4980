"""Reads CSV and TSV files, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from data_tools.inputs.decoding import TextFile
from data_tools.inputs.headers import HEADER_WITHIN, Header, choose_header
from data_tools.inputs.options import ReadOptions, unescape
from data_tools.inputs.rows import MAX_RECORD_BYTES, BadRecord, Row
from data_tools.inputs.source import Source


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
                fix = "Fix its quotation marks (--no-quotes treats them all as text, and --quote-char names another)"
                yield BadRecord(place, f"it is not valid CSV ({error})".replace("\t", "\\t"), fix)
                continue
            if cells is None:
                return
            if header.is_filler(cells):
                continue
            if any(cells[len(header.names) :]):
                cause = f"it has {len(cells)} cells, and the table has {len(header.names)} columns"
                fix = f"Quote the cells that hold {header.delimiter!r}, name another --delimiter or --quote-char"
                yield BadRecord(place, cause, fix)
            elif options.no_header and not source.loads_all_columns and len(cells) < len(header.names):
                cause = f"it has only {len(cells)} of the {len(header.names)} columns"
                yield BadRecord(place, cause, "Remove it, name another --delimiter")
            else:
                yield place, dict(zip(header.names, cells, strict=False))


def _reader(lines: Iterable[str], delimiter: str, options: ReadOptions, **dialect: Any) -> Any:
    quoting: Any = csv.QUOTE_NONE if options.no_quotes else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, quotechar=options.quote_char or '"', **dialect)


def _find_header(file: TextFile, options: ReadOptions) -> Header:
    with file.open(metered=False) as text:
        head = text.read(2**18)
    declared = re.match(r'"?sep=([^\r\n"])', head)  # Excel's own hint
    if options.delimiter:
        delimiters = unescape(options.delimiter)
    elif declared:
        delimiters = declared[1]
    elif file.source.format == "tsv":
        delimiters = "\t" if options.no_header else "\t,;|"
    else:
        delimiters = ",;\t|"
    rows = [row for delimiter in delimiters for row in _first_rows(head, delimiter, options)]
    header = choose_header([row for row in rows if row.line > bool(declared)], file.source.name, file.source, options)
    return header._replace(line=max(header.line, bool(declared)))


def _first_rows(head: str, delimiter: str, options: ReadOptions, skips_spaces: bool = False) -> list[Header]:
    rows, reader = [], _reader(io.StringIO(head, newline="\n"), delimiter, options, skipinitialspace=skips_spaces)
    with suppress(csv.Error):
        for cells in islice(filter(any, reader), HEADER_WITHIN):
            is_spaced = len(cells) > 1 and all(cell == f" {cell.strip()}" for cell in cells[1:])
            rows.append(Header(reader.line_num, delimiter, cells, is_spaced or skips_spaces))
    # A quotation mark after ", " opens a quoted cell only if such spaces are skipped, so parse again.
    if options.no_header and not skips_spaces and 2 * sum(row.is_spaced for row in rows) > len(rows):
        return _first_rows(head, delimiter, options, skips_spaces=True)
    return [row._replace(is_spaced=skips_spaces) for row in rows] if options.no_header else rows
