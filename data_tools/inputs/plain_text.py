"""Reads text files: one document each, or split at lines, blank lines or a separator."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path

from data_tools.common.records import LongText
from data_tools.common.storage import replacing
from data_tools.inputs.decoding import NotText, TextFile
from data_tools.inputs.options import ReadOptions, unescape
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import BLOCK, Source

LONG_TEXT = 8 * 2**20  # characters
_BOUNDARIES = {"lines": r"\n", "blank-lines": r"\n(?:(?:[ \t]*\n)+|[ \t]*\Z)"}
_LOOKAHEAD = 4096  # a boundary this near the end of a block may continue in the next


def text_records_with_lines(source: Source, options: ReadOptions) -> Iterator[tuple[int, str | LongText | BadRecord]]:
    """Each record, after the number of the line on which it begins."""
    if options.separator:
        # The line breaks around a separator that has a line to itself belong to neither document.
        boundary = rf"\n?{re.escape(unescape(options.separator))}\n?|\n\Z"
    elif options.split_on in _BOUNDARIES:
        boundary = _BOUNDARIES[options.split_on]
    else:
        yield 1, _whole(source, options)
        return
    blocks, lines = TextFile.of(source, options.encoding).blocks(), _LineCount()
    if options.split_on == "blank-lines":
        first = next(blocks, "")
        lines.count += len(first) - len(first := first.lstrip("\n"))
        blocks = chain([first], blocks)
    line = lines.count
    for document in _documents(_pieces(blocks, re.compile(boundary), lines), source):
        yield line, document
        line = lines.count


@dataclass
class _LineCount:
    count: int = 1


def _whole(source: Source, options: ReadOptions) -> str | LongText | BadRecord:
    try:
        file = TextFile.of(source, options.encoding)
        blocks, length = [], 0
        for block in file.blocks():
            blocks.append(block)
            length += len(block)
            if length > LONG_TEXT:
                if options.skip_bad:  # decode all of it now, as it cannot be skipped later
                    for _ in file.blocks():
                        pass
                return LongText(partial(file.blocks, metered=False))
        return "".join(blocks)
    except NotText as error:
        return error.bad


def _pieces(blocks: Iterator[str], boundary: re.Pattern[str], lines: _LineCount) -> Iterator[str | None]:
    """The text in pieces of bounded length, with None at each boundary."""
    text = ""
    for block in chain(blocks, [None]):
        text += block or ""
        start, settled = 0, len(text) - (0 if block is None else _LOOKAHEAD)
        for match in boundary.finditer(text):
            if match.end() > settled:
                settled = min(settled, match.start())
                break
            lines.count += text.count("\n", start, match.end())
            yield text[start : match.start()]
            yield None
            start = match.end()
        if settled > start:
            lines.count += text.count("\n", start, settled)
            yield text[start:settled]
        text = text[max(start, settled) :]


def _documents(pieces: Iterator[str | None], source: Source) -> Iterator[str | LongText]:
    for number in count():
        document = iter(pieces.__next__, None)
        held, length = [], 0
        for piece in document:
            held.append(piece)
            length += len(piece)
            if length > LONG_TEXT:
                yield _spooled(chain(held, document), source.scratch_file(f"{number}.txt"))
                break
        else:
            if not held:
                return
            yield "".join(held)


def _spooled(pieces: Iterator[str], path: Path) -> LongText:
    """Copy a long document to a file, since finding it again would mean reading all those before it."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as out:
        out.writelines(pieces)

    def chunks() -> Iterator[str]:
        with path.open(encoding="utf-8", newline="") as file:
            yield from iter(partial(file.read, BLOCK), "")

    return LongText(chunks)
