"""Reads the sheets of Excel and OpenDocument files. Each cell becomes text, as in a CSV file."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from data_tools.common.errors import InputError, import_extra
from data_tools.inputs.headers import HEADER_WITHIN, Header, NoHeader, choose_header
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import BadRecord, Row
from data_tools.inputs.source import Source

log = logging.getLogger(__name__)


def spreadsheet_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    """The rows of every visible sheet that has a column to read."""
    calamine = import_extra("python_calamine", "spreadsheets", f"Reading {source.name}")
    refusals: dict[str, NoHeader | None] = {}
    try:
        with source.open_seekable() as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            for sheet in book.sheets_metadata:
                if sheet.visible != calamine.SheetVisibleEnum.Visible:
                    log.warning(f"{source.name}: the hidden sheet '{sheet.name}' is left out.")
                elif (cells := book.get_sheet_by_name(sheet.name)).start is not None:
                    try:
                        yield from _sheet_rows(cells, source, options)
                        refusals[sheet.name] = None
                    except NoHeader as refusal:
                        refusals[sheet.name] = refusal
    except calamine.CalamineError as error:
        raise InputError(
            f"{source.name} cannot be read as a spreadsheet: {error}. If it is of another format, say so with "
            "--format. Otherwise save it again, without a password or cells far outside its table."
        ) from None
    for name, reason in refusals.items():
        if reason and all(refusals.values()):
            raise reason
        if reason:
            log.warning(f"{source.name}: the sheet '{name}' is left out, as it has no column to read.")
    if len(read := [f"'{name}'" for name, reason in refusals.items() if not reason]) > 1:
        log.warning(f"{source.name}: the sheets {', '.join(read)} are all read. Hide any that holds no documents.")


def _sheet_rows(sheet: Any, source: Source, options: ReadOptions) -> Iterator[Row]:
    margin = [""] * sheet.start[1]  # so that column 1 is A
    numbered = enumerate(([*margin, *map(_text, cells)] for cells in sheet.iter_rows()), start=1)
    rows = (Header(number, "", cells) for number, cells in numbered if any(map(str.strip, cells)))
    first = list(islice(rows, HEADER_WITHIN))
    header = choose_header(first, f"{source.name}, sheet '{sheet.name}'", source, options)
    for number, _, cells, *_ in chain(first, rows):
        if number > header.line and not header.is_filler(cells):
            yield f"sheet '{sheet.name}', row {number}", dict(zip(header.names, cells, strict=True))


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell).replace("\r\n", "\n")
