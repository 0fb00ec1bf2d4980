"""Turns --max-tokens into an amount of input, so that every later pass can stop there without tokenizing."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from data_tools.common.errors import InputError
from data_tools.common.records import Answered, Document
from data_tools.tokenizing import batches
from data_tools.tokenizing.batches import Piece
from data_tools.tokenizing.encoding import Encoder


def size_within(max_tokens: int, documents: Iterable[Document], encoder: Encoder, is_all: bool = True) -> int | None:
    """How much of the documents, in the units of `Measured.size`, fits in the budget. None if they all do.

    Unless they are all there is, a last batch that is not full does not count: where it ends would move the result.
    """

    def tokens(pieces: list[Piece]) -> int:
        return len(encoder.encode(replace(batch, pieces=pieces)).ids) if pieces else 0

    size, left = 0, max_tokens
    for batch in encoder.batches(documents):
        if not is_all and sum(piece.length for piece in batch.pieces) < batches.PIECE_CHARACTERS:
            break
        if (needed := tokens(_closed(batch.pieces))) <= left:
            left -= needed if batch.pieces[-1].ends_document else tokens(batch.pieces)
            size += _size(batch.pieces)
            continue
        pieces = batch.pieces
        sizes = range(1, _size(pieces) + 1)
        size += bisect_right(sizes, left, key=lambda size: tokens(_closed(_first(size, pieces))))
        if not size:
            raise InputError(f"--max-tokens {max_tokens} leaves room for no document. Give more.")
        return size
    return None


def _size(pieces: list[Piece]) -> int:
    return sum(1 if isinstance(piece.content, Answered) else piece.length for piece in pieces)


def _first(size: int, pieces: list[Piece]) -> list[Piece]:
    kept = []
    for piece in pieces:
        if size > 0:
            content = piece.content
            kept.append(piece if isinstance(content, Answered) else piece._replace(content=content[:size]))
        size -= _size([piece])
    return kept


def _closed(pieces: list[Piece]) -> list[Piece]:
    """The pieces as if the input ended with them, so that the last one gets its EOS."""
    return [*pieces[:-1], pieces[-1]._replace(ends_document=True)]
