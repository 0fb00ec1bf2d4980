"""Reads JSON lines, and JSON arrays of any length. The content decides which, since C4's .json files hold lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

import orjson

from data_tools.common.errors import InputError
from data_tools.inputs.decoding import NAME_THE_ENCODING, TextFile, undecodable_cause
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import MAX_RECORD_BYTES, SAVE_AS_TEXT, TOO_LARGE, BadRecord, Row
from data_tools.inputs.source import BLOCK, COMPRESSED_SUFFIX, Source, Span

_TOO_DEEP = "it nests too deeply, or holds too long a number"
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def json_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    if source.span:
        yield from _line_rows(iter(_lines_within(source, source.span)))
        return
    file = TextFile.of(source, options.encoding)
    if _is_indented_or_an_array(file):
        with file.open() as text:
            yield from _ValueStream(text, source.name).rows(options.text_field or "text")
    elif _is_plain_utf8(file):
        with source.open() as raw:  # orjson is fastest on bytes
            yield from _line_rows(iter(partial(raw.readline, MAX_RECORD_BYTES), b""))
    else:
        with file.open() as text:
            yield from _line_rows(map(str.encode, iter(partial(text.readline, MAX_RECORD_BYTES), "")))


def can_be_read_in_spans(source: Source, options: ReadOptions) -> bool:
    """Whether a record begins after every line feed among the stored bytes."""
    if source.format not in ("json", "jsonl") or COMPRESSED_SUFFIX.search(source.name) or source.is_compressed():
        return False
    file = TextFile.of(source, options.encoding)
    return _is_plain_utf8(file) and not _is_indented_or_an_array(file)


def _is_indented_or_an_array(file: TextFile) -> bool:
    is_array = re.match(r"\s*\[" if file.source.format == "json" else r"\s*\[\s*[{\]]", file.head)
    return bool(is_array or re.match(r"\s*\{[ \t]*[\r\n]", file.head))


def _is_plain_utf8(file: TextFile) -> bool:
    return codecs.lookup(file.encoding).name in ("utf-8", "utf-8-sig") and not file.ends_lines_with_cr


def _lines_within(source: Source, span: Span) -> list[bytes]:
    with source.open_stored() as file:
        before = file.seek(max(span.start - 1, 0))  # the byte that tells whether a line begins at the start
        lines = io.BytesIO(file.read(span.stop - before)).readlines()[bool(span.start) :]
        if lines and not lines[-1].endswith(b"\n"):
            lines[-1] += file.readline(MAX_RECORD_BYTES)
    span.lines = len(lines)
    return lines


def _line_rows(lines: Iterator[bytes]) -> Iterator[Row | BadRecord]:
    for number, line in enumerate(lines, start=1):
        place = f"line {number}"
        if len(line) >= MAX_RECORD_BYTES:
            yield BadRecord(place, TOO_LARGE, SAVE_AS_TEXT)
            while line and not line.endswith(b"\n"):
                line = next(lines, b"")
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError:
            yield from _lenient_row(place, line)
        else:
            yield (place, value) if type(value) is dict else _not_an_object(place)


def _lenient_row(place: str, line: bytes) -> Iterator[Row | BadRecord]:
    """Accept what orjson refuses: blank lines, the NaN that Python writes, and the BOMs of concatenated files."""
    try:
        if text := line.decode("utf-8-sig").rstrip():
            value = _DECODER.decode(text)
            yield (place, value) if isinstance(value, dict) else _not_an_object(place)
    except UnicodeDecodeError as error:
        yield BadRecord(place, undecodable_cause(error), NAME_THE_ENCODING)
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        yield BadRecord(place, cause, "Write one whole object on each line")
    except (RecursionError, ValueError):
        yield BadRecord(place, _TOO_DEEP)


def _not_an_object(place: str) -> BadRecord:
    return BadRecord(place, "it is not a JSON object", 'Write it as {"text": "..."}')


class _ValueStream:
    """Feeds the standard parser one value at a time. Neither ijson nor json-stream can give a record's line."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def rows(self, text_field: str) -> Iterator[Row | BadRecord]:
        """A row for each top-level object, and for each item of a top-level array. A bare string is a text."""
        while self._peek():
            if not self._take("["):
                yield self._row(text_field)
                continue
            while not self._take("]"):
                yield self._row(text_field)
                if not self._take(",") and self._peek() != "]":
                    raise self._error("it is not valid JSON (Expecting ',' or ']')")

    def _row(self, text_field: str) -> Row | BadRecord:
        self._peek()
        place, value = f"line {self._line}", self._value()
        if isinstance(value, str):
            return place, {text_field: value}
        return (place, value) if isinstance(value, dict) else _not_an_object(place)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_be_incomplete and self._read_more()):
                    self._move_to(error.pos)
                    raise self._error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError):
                raise self._error(_TOO_DEEP) from None
            else:
                self._move_to(end)
                return value

    def _peek(self) -> str:
        """Skip white space, and return the next character, or an empty string at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) >= MAX_RECORD_BYTES:
            raise self._error(TOO_LARGE, SAVE_AS_TEXT)
        more = self._file.read(max(BLOCK, len(rest)))  # doubling, as each attempt parses from the value's start
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)

    def _error(self, cause: str, fix: str = "Fix that, as the rest cannot be read without it") -> InputError:
        return InputError(f"{self._name}, line {self._line}: {cause}. {fix}.")
