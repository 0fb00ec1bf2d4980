"""Reads an input file as text, with LF line endings, and finds the line of a byte that cannot be decoded."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TextIO

from data_tools.common.errors import InputError
from data_tools.common.text import bom_encoding
from data_tools.inputs.rows import BadRecord
from data_tools.inputs.source import BLOCK, Source

NAME_THE_ENCODING = "Name the file's encoding, such as --encoding cp1252"


class NotText(InputError):
    """A file that cannot be decoded."""

    def __init__(self, source: Source, bad: BadRecord) -> None:
        super().__init__(bad.message(source.name))
        self.bad, self.file = bad, source.name


@dataclass(frozen=True)
class TextFile:
    source: Source
    encoding: str
    head: str  # how the text begins

    @classmethod
    def of(cls, source: Source, encoding: str | None) -> "TextFile":
        """Find the file's encoding. A BOM overrides `encoding`, so that one flag serves a folder of mixed files."""
        head = source.head()
        encoding = bom_encoding(head) or encoding
        if not encoding and (bad := full_of_nuls(head, "line 1")):
            raise NotText(source, bad)
        encoding = encoding or "utf-8-sig"
        return cls(source, encoding, head.decode(encoding, errors="replace"))

    @property
    def ends_lines_with_cr(self) -> bool:
        """Whether lines end in CR alone, as in files from Excel for Mac. Otherwise a lone CR is part of the text."""
        return self.head.count("\r") - self.head.count("\r\n") > self.head.count("\n") or (
            "\r" in self.head.partition("\n")[0].rstrip("\r") and self.source.format != "text"
        )

    @contextmanager
    def open(self, metered: bool = True) -> Iterator[TextIO]:
        try:
            with self.source.open(metered) as file:
                yield io.TextIOWrapper(file, self.encoding, newline=None if self.ends_lines_with_cr else "\n")
        except UnicodeError as error:
            raise NotText(self.source, self._undecodable(error)) from None

    def blocks(self, metered: bool = True) -> Iterator[str]:
        """The text in blocks, with each CRLF replaced by LF."""
        with self.open(metered) as file:
            held = ""
            while block := file.read(BLOCK):
                block, held = held + block, "\r" if block.endswith("\r") else ""
                yield block.removesuffix(held).replace("\r\n", "\n")
            if held:
                yield held

    def _undecodable(self, error: UnicodeError) -> BadRecord:
        line = 1
        with self.source.open(metered=False) as file, suppress(UnicodeError):
            try:
                for text in codecs.iterdecode(iter(partial(file.read, BLOCK), b""), self.encoding):
                    line += text.count("\n")
            except UnicodeDecodeError as found:
                line += found.object[: found.start].decode(self.encoding, errors="replace").count("\n")
        return BadRecord(f"line {line}", undecodable_cause(error), NAME_THE_ENCODING)


def full_of_nuls(head: bytes, place: str) -> BadRecord | None:
    """Detect binary data, or UTF-16 without a BOM. NUL is valid UTF-8, so decoding alone would not."""
    if head.count(0) <= max(1, len(head) // 10):
        return None
    cause = "it is full of NUL bytes, so it is binary, or UTF-16 without a BOM"
    return BadRecord(place, cause, "Leave it out, or pass --encoding utf-16-le")


def undecodable_cause(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    encoding = "in that encoding" if error.encoding == "charmap" else error.encoding.upper()
    return f"the byte 0x{error.object[error.start]:02x} is not valid {encoding}"
