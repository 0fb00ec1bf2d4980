"""Turns batches into token ids, on any thread or machine."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from data_tools.common.records import Answered, Document
from data_tools.tokenizing import engines
from data_tools.tokenizing.batches import Batch, Batcher
from data_tools.tokenizing.dialogues import (
    SCORED,
    STARTS_DOCUMENT,
    Dialogue,
    DialogueEncoder,
    fit_to_rows,
    keeps_every_byte,
)
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.tokenizer import FastTokenizer, token_byte_lengths, token_dtype, vocab_size

SAMPLE_CHARACTERS = 512  # of each batch, on which a fast engine is checked
ENGINE_LIFE = 256_000_000  # characters, after which a new engine takes over: a fast one caches every word that it meets


@dataclass(frozen=True)
class EncodingRules:
    keeps_special: bool = False  # whether a special token that a text spells out becomes that token
    too_long: str = "split"  # what becomes of a dialogue of more than `seq_len` tokens
    seq_len: int = 0


class Encoded(NamedTuple):
    """A batch as ids."""

    split: str
    ids: np.ndarray
    flags: np.ndarray | None  # for dialogues, and for text in which an EOS need not end a document
    ends: np.ndarray  # where in `ids` documents end
    bytes: int  # of the text
    dropped: int = 0  # dialogues that are too long
    truncated: int = 0


class _EnginePerThread(threading.local):
    engine: engines.Engine
    description = ""
    characters_left = 0


class Encoder:
    def __init__(
        self, tokenizer: FastTokenizer, engine: str = engines.REFERENCE, rules: EncodingRules | None = None
    ) -> None:
        self.rules = rules or EncodingRules()
        self._tokenizer = tokenizer
        self._engine = engine
        self._description = engines.description_of(tokenizer, self.rules.keeps_special)
        self._reference = engines.hugging_face(self._description)
        self._local = _EnginePerThread()
        self._vocab_size = vocab_size(tokenizer)
        self.batcher = Batcher(self._reference, self._vocab_size)
        self._dtype = token_dtype(self._vocab_size)
        self._eos = np.array([tokenizer.eos_token_id], np.uint32)
        self._bos = np.array([] if (bos := bos_id(tokenizer)) is None else [bos], np.uint32)
        self.marks_starts = self.rules.keeps_special or bos == tokenizer.eos_token_id
        model = tokenizer.backend_tokenizer.model
        self._eos_as_characters = [token.id for character in tokenizer.eos_token for token in model.tokenize(character)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._tokenizer, self._engine, self.rules)

    def batches(self, documents: Iterable[Document]) -> Iterator[Batch]:
        return self.batcher.batches(documents)

    def encode(self, batch: Batch) -> Encoded:
        """Tokenize a batch. Raises `Disagreement` if the fast engine differs from Hugging Face on a sample of it."""
        is_dialogues = isinstance(batch.pieces[0].content, Answered)
        return self._encode_dialogues(batch) if is_dialogues else self._encode_text(batch)

    def _encode_dialogues(self, batch: Batch) -> Encoded:
        """The two dialogues of a preference follow each other, as one document."""
        whole = self._whole_dialogues(batch)
        fitted = [fit_to_rows(dialogues, self.rules.seq_len, self.rules.too_long) for dialogues in whole]
        kept = [dialogue for dialogues in fitted for dialogue in dialogues]
        sizes = [[sum(len(dialogue.ids) for dialogue in each) for each in records] for records in (whole, fitted)]
        return Encoded(
            batch.split,
            ids=np.concatenate([self._eos[:0], *(dialogue.ids for dialogue in kept)]).astype(self._dtype),
            flags=np.concatenate([np.empty(0, np.uint8), *(dialogue.flags for dialogue in kept)]),
            ends=np.cumsum(list(filter(None, sizes[1])), dtype=int),
            bytes=sum(dialogue.bytes for dialogue in kept),
            dropped=sizes[1].count(0),
            truncated=sum(0 < after < before for before, after in zip(*sizes, strict=True)),
        )

    def _encode_text(self, batch: Batch) -> Encoded:
        """A text gets any BOS and an EOS, unless it spells them out itself. Ids from a token file stay as they are."""
        contents, ends_document = zip(*batch.pieces, strict=True)
        texts = [content for content in contents if isinstance(content, str)]
        ids_of_texts, is_text = self._ids(texts) if texts else [], np.full(len(contents), True)
        size = sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
        if texts and not self.rules.keeps_special and self._eos[0] in np.concatenate(ids_of_texts):
            ids_of_texts = list(map(self._without_eos, ids_of_texts))
        parts = ids_of_texts
        if len(texts) < len(contents):
            is_text, remaining = np.array([isinstance(content, str) for content in contents]), iter(ids_of_texts)
            parts = [next(remaining) if isinstance(content, str) else content for content in contents]
            size += sum(int(self._byte_lengths[content].sum()) for content in contents if not isinstance(content, str))
        ids, lengths = self._with_marks(parts, is_text, np.array([not batch.continues, *ends_document]))
        ends = np.cumsum(lengths)[np.array(ends_document)]
        if len(texts) < len(contents):  # in a token file, each EOS ends a document
            ends = np.union1d(ends, np.flatnonzero((ids == self._eos[0]) & ~is_text.repeat(lengths)) + 1)
        flags = _text_flags(len(ids), ends, batch.continues) if self.marks_starts else None
        return Encoded(batch.split, ids, flags, ends, size)

    def _with_marks(self, parts: list[np.ndarray], is_text: np.ndarray, is_boundary: np.ndarray) -> tuple[Any, Any]:
        """The parts end to end with each BOS and EOS, and their lengths. A document may begin or end between two."""
        lengths = np.fromiter(map(len, parts), int, len(parts))
        stops, ids = np.cumsum(lengths), np.concatenate(parts, dtype=self._dtype, casting="unsafe")
        edges, is_filled = np.full((len(parts), 2), -1), lengths > 0
        places = np.stack([stops - lengths, stops], axis=1)
        edges[is_filled] = ids[places[is_filled] - [0, 1]]
        marks = np.array([*(self._bos if len(self._bos) else [-1]), self._eos[0]], int)
        is_added = is_text[:, None] & np.stack([is_boundary[:-1], is_boundary[1:]], axis=1)
        is_added &= (edges != marks) & (marks >= 0)
        return np.insert(ids, places[is_added], marks[np.nonzero(is_added)[1]]), lengths + is_added.sum(axis=1)

    def _without_eos(self, ids: np.ndarray) -> np.ndarray:
        """Replace any EOS with its characters' ids. A Unigram model, such as T5's, matches EOS in ordinary text."""
        if self._eos[0] not in ids:
            return ids
        return np.concatenate([self._eos_as_characters if i == self._eos[0] else [i] for i in ids]).astype(np.uint32)

    def _ids(self, texts: list[str]) -> list[np.ndarray]:
        if self._engine == engines.REFERENCE:
            return self._reference(texts)
        engine = self._fast_engine(self._description, sum(map(len, texts)))
        engines.compare(engine, self._reference, [_sample(texts)])
        return engine(texts)

    def _whole_dialogues(self, batch: Batch) -> list[list[Dialogue]]:
        records: list[Any] = [piece.content for piece in batch.pieces]
        if self._engine == engines.REFERENCE or not self._keeps_every_byte:
            return list(map(self._dialogues.encode_all, records))
        engine = self._fast_engine(self._description_with_specials, sum(piece.length for piece in batch.pieces))
        whole = [self._dialogues.encode_all(record, engine) for record in records]
        for fast, expected in zip(whole[-1], self._dialogues.encode_all(records[-1]), strict=True):
            if not (np.array_equal(fast.ids, expected.ids) and np.array_equal(fast.flags, expected.flags)):
                raise engines.Disagreement("its ids or targets differ from Hugging Face's for a dialogue")
        return whole

    def _fast_engine(self, description: str, characters: int) -> engines.Engine:
        local = self._local
        if local.characters_left <= 0 or local.description is not description:
            local.engine = self._reference  # so that the old cache is freed before a new one is made
            local.engine, local.description = engines.start(self._engine, description), description
            local.characters_left = ENGINE_LIFE
        local.characters_left -= characters
        return local.engine

    @cached_property
    def _description_with_specials(self) -> str:
        return engines.description_of(self._tokenizer, keeps_special=True)

    @cached_property
    def _keeps_every_byte(self) -> bool:
        return keeps_every_byte(self._tokenizer)

    @cached_property
    def _dialogues(self) -> DialogueEncoder:
        return DialogueEncoder(self._tokenizer, self.rules.keeps_special)

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        return token_byte_lengths(self._tokenizer)


def _text_flags(length: int, ends: np.ndarray, continues: bool) -> np.ndarray:
    flags = np.full(length, SCORED, np.uint8)
    flags[ends[ends < length]] |= STARTS_DOCUMENT
    flags[: 0 if continues else 1] |= STARTS_DOCUMENT
    return flags


def _sample(texts: list[str]) -> str:
    """An excerpt chosen by a hash of the texts' lengths, so that every run checks the same one."""
    digest = xxhash.xxh64_intdigest(str(list(map(len, texts))).encode())
    text = texts[digest % len(texts)]
    start = (digest >> 32) % max(1, len(text) - SAMPLE_CHARACTERS)
    return text[start : start + SAMPLE_CHARACTERS]
