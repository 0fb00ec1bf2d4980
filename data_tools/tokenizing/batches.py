"""Groups documents into batches, the units of work. Batches depend only on the documents and the tokenizer."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from data_tools.common.errors import InputError
from data_tools.common.records import Answered, Document, Record, TokenFile, slice_record, texts
from data_tools.tokenizing.engines import Engine

# Hugging Face needs over 100 bytes of memory for each one of text, so a long document is fed to it in pieces.
PIECE_CHARACTERS = 262_144
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")


class Piece(NamedTuple):
    content: str | np.ndarray | Answered
    ends_document: bool

    @property
    def length(self) -> int:
        content = self.content
        return len(content) if isinstance(content, str | np.ndarray) else sum(map(len, texts(content)))


@dataclass(frozen=True)
class Batch:
    split: str
    number: int  # within its split
    pieces: list[Piece]
    continues: bool = False  # whether its first piece is of a document that an earlier batch began


class Batcher:
    def __init__(self, reference: Engine, vocab_size: int) -> None:
        self._reference = reference
        self._vocab_size = vocab_size

    def batches(self, documents: Iterable[Document]) -> Iterator[Batch]:
        unfinished: dict[str, list[Piece]] = defaultdict(list)
        lengths: Counter[str] = Counter()
        numbers: Counter[str] = Counter()
        continues: dict[str, bool] = defaultdict(bool)
        for split, record in documents:
            for piece in self._pieces(record):
                unfinished[split].append(piece)
                lengths[split] += piece.length
                if lengths[split] >= PIECE_CHARACTERS:
                    yield Batch(split, numbers[split], unfinished.pop(split), continues[split])
                    lengths[split], continues[split] = 0, not piece.ends_document
                    numbers[split] += 1
        for split, pieces in unfinished.items():
            yield Batch(split, numbers[split], pieces, continues[split])

    def window(self, document: Document, size: int, number: int, width: int) -> Iterator[Batch]:
        """The batches of a long document of `size` units that begin in one of its windows of `width`.

        They run from the window's first safe cut to that of a later one, so each window is found on its own.
        """
        split, record = document
        starts = range(number * width, size, width)
        first = self._first_cut(record, starts[0], width) if starts else None
        if first is None:
            return
        last = next(filter(None, (self._first_cut(record, start, width) for start in starts[1:])), size)
        batches = list(self.batches([Document(split, slice_record(record, first, last))]))
        batches[0] = replace(batches[0], continues=first > 0)
        batches[-1].pieces[-1] = batches[-1].pieces[-1]._replace(ends_document=last == size)
        yield from batches

    def _first_cut(self, record: Record, start: int, width: int) -> int | None:
        if not start or isinstance(record, TokenFile):
            return start
        for length in (4 * _CONTEXT, width):  # the short one nearly always has a cut
            text = "".join(texts(slice_record(record, start - _CONTEXT, start + min(length, width))))
            places = range(_CONTEXT, len(text) - 2 * _CONTEXT, PIECE_CHARACTERS // 4)
            if cut := next(filter(None, (self._safe_cut(text, near) for near in places)), None):
                return start - _CONTEXT + cut
        return None

    def _pieces(self, record: Record) -> Iterable[Piece]:
        if (isinstance(record, str) and len(record) <= PIECE_CHARACTERS) or isinstance(record, Answered):
            return [Piece(record, ends_document=True)]
        if isinstance(record, TokenFile):
            return self._pieces_of_ids(record)
        return self._pieces_of_text(texts(record))

    def _pieces_of_ids(self, file: TokenFile) -> Iterator[Piece]:
        held = None
        for chunk in file.chunks():
            if len(unknown := chunk[(chunk < 0) | (chunk >= self._vocab_size)]):
                raise InputError(
                    f"{file.name} holds the id {unknown[0]}, and the tokenizer has only {self._vocab_size:,} "
                    "tokens. Give the --tokenizer that made the file."
                )
            for start in range(0, len(chunk), PIECE_CHARACTERS):
                if held is not None:
                    yield Piece(held, ends_document=False)
                held = np.array(chunk[start : start + PIECE_CHARACTERS], np.uint32)
        if held is not None:
            yield Piece(held, ends_document=True)

    def _pieces_of_text(self, chunks: Iterable[str]) -> Iterator[Piece]:
        text, near = "", PIECE_CHARACTERS
        for chunk in chunks:
            text += chunk
            start = 0
            while near + 2 * _CONTEXT < len(text):
                if cut := self._safe_cut(text, near):
                    yield Piece(text[start:cut], ends_document=False)
                    start, near = cut, cut + PIECE_CHARACTERS
                else:
                    near += PIECE_CHARACTERS // 4
            text, near = text[start:], near - start
        yield Piece(text, ends_document=True)

    def _safe_cut(self, text: str, near: int) -> int | None:
        """The end of a word after `near` at which a cut does not change the ids of the text around it."""
        for match in islice(_WORD_END.finditer(text, near, near + _CONTEXT), 4):
            cut = match.start()
            before, after = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
            left, right, whole = self._reference([before, after, before + after])
            if np.array_equal(np.concatenate([left, right]), whole):
                return cut
        return None
