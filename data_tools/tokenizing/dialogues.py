"""Turns prompt/response pairs and chats into token ids, with the loss on the responses only."""

import json
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, normalizers

from data_tools.common.records import Answered, AnyDialogue, Conversation, Pair, dialogues_in
from data_tools.tokenizing.engines import Engine
from data_tools.tokenizing.responses import render_chat
from data_tools.tokenizing.special_tokens import SpecialTokens, bos_id
from data_tools.tokenizing.templates import ChatTemplate
from data_tools.tokenizing.tokenizer import FastTokenizer, token_byte_lengths

# The bits of a row's `flags` column.
SCORED = 1  # this token is a target
STARTS_DOCUMENT = 2  # an EOS may also stand inside a document, so it cannot mark the boundary


class Dialogue(NamedTuple):
    ids: np.ndarray
    flags: np.ndarray  # uint8, one for each id
    bytes: int  # of its text, in UTF-8


class _Tokens(NamedTuple):
    """As much of Hugging Face's `Encoding` as is needed here."""

    ids: list[int]
    offsets: np.ndarray


def keeps_every_byte(tokenizer: FastTokenizer) -> bool:
    """Whether the bytes of the tokens are those of the text, in order, as in most byte-level tokenizers."""
    backend, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder.values()
    is_plain = backend.normalizer is None or isinstance(backend.normalizer, normalizers.NFC)
    strips = any(token.lstrip or token.rstrip for token in added)
    return isinstance(backend.decoder, decoders.ByteLevel) and is_plain and not strips


class DialogueEncoder:
    """Tokenizes dialogues. A special token that a message spells out is ordinary text, unless `keeps_special`."""

    def __init__(self, tokenizer: FastTokenizer, keeps_special: bool = False) -> None:
        self._tokenizer, self._keeps_special = tokenizer, keeps_special
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it would trim the spaces off the offsets
        self._specials = SpecialTokens(tokenizer)
        self._bos, self._eos = bos_id(tokenizer), tokenizer.eos_token_id

    def encode_all(self, record: Answered, engine: Engine | None = None) -> list[Dialogue]:
        return [self.encode(each, engine) for each in dialogues_in(record)]

    def encode(self, record: AnyDialogue, engine: Engine | None = None) -> Dialogue:
        """A fast `engine` must match special tokens, and the tokenizer must be one that `keeps_every_byte`."""
        if isinstance(record, Pair):
            text, start = record.prompt + record.response, len(record.prompt)
            spelled = () if self._keeps_special else self._specials.pattern.finditer(text)
            cuts = [token.start() + 1 for token in spelled]
            ids, scored = self._tokenize(text, [(start, len(text))], cuts, engine, restart=start)  # as in generation
            if self._bos is not None and ids[:1] != [self._bos]:
                ids, scored = [self._bos, *ids], [False, *scored]
            lacks_ending = not (record.response and ids[-1:] == [self._eos])
        else:
            text, responses, cuts, lacks_ending, _ = render_chat(
                self._template, Conversation.of(record), self._keeps_special
            )
            ids, scored = self._tokenize(text, responses, cuts, engine)
        if lacks_ending:
            ids, scored = [*ids, self._eos], [*scored, True]
        flags = np.array(scored, np.uint8) * SCORED
        flags[0] = STARTS_DOCUMENT  # and never a target: nothing of its own document comes before it
        return Dialogue(np.array(ids, np.uint32), flags, len(text.encode()))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _in_mid_text(self) -> Tokenizer:
        """The tokenizer without the space that SentencePiece and others put before a text."""
        return Tokenizer.from_str(json.dumps(json.loads(self._backend.to_str(), object_hook=_without_prefix)))

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        lengths = token_byte_lengths(self._tokenizer)
        for number, token in self._tokenizer.added_tokens_decoder.items():
            lengths[number] = len(token.content.encode())
        return lengths

    def _encode_fast(self, text: str, engine: Engine | None) -> _Tokens | None:
        """An engine gives no offsets, so they come from the bytes of each token, if those add up to the text."""
        if engine is None or not (text.isascii() or unicodedata.is_normalized("NFC", text)):
            return None
        [ids], data = engine([text]), np.frombuffer(text.encode(), np.uint8)
        ends = np.cumsum(lengths := self._byte_lengths[ids])
        if lengths.sum() != len(data):
            return None
        begun = np.cumsum(data & 0xC0 != 0x80)  # the characters, up to each byte
        return _Tokens(ids.tolist(), np.stack([begun[ends - lengths] - 1, begun[ends - 1]], axis=1))

    def _parts(self, text: str, cuts: list[int], restart: int, engine: Engine | None) -> Iterator[tuple[int, Any]]:
        """Each part's offset and tokens. A part at 0 or `restart` is tokenized as a new text, others as mid-text."""
        for offset, stop in pairwise([*sorted({0, restart, *cuts}), len(text)]):
            if offset not in (0, restart):
                encoding = self._in_mid_text.encode(text[offset:stop], add_special_tokens=False)
                specials = (n for n, token in enumerate(encoding.tokens) if self._specials.pattern.search(token))
                if (count := next(specials, None)) is None:
                    yield offset, encoding
                    continue
                special = offset + encoding.offsets[count][0]  # the usual prefix spaces apply again from here
                yield offset, self._in_mid_text.encode(text[offset:special], add_special_tokens=False)
                offset = special
            part = text[offset:stop]
            yield offset, self._encode_fast(part, engine) or self._backend.encode(part, add_special_tokens=False)

    def _tokenize(
        self, text: str, responses: list[tuple[int, int]], cuts: list[int], engine: Engine | None, restart: int = 0
    ) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is of a response. The text is tokenized in parts, so no token spans a cut."""
        is_response = np.zeros(len(text) + 1, bool)
        for start, end in responses:
            is_response[start:end] = True
        ids, scored = [], []
        for offset, encoding in self._parts(text, cuts, restart, engine):
            firsts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T + offset
            begins_inside, ends_inside = is_response[firsts], is_response[np.maximum(firsts, ends - 1)]
            for n in np.flatnonzero(begins_inside != ends_inside):
                token = text[firsts[n] : ends[n]]
                if self._specials.pattern.fullmatch(token.strip()):  # which has swallowed the white space beside it
                    begins_inside[n] = ends_inside[n] = is_response[ends[n] - len(token.lstrip())]
            ids += encoding.ids
            scored += (begins_inside | ends_inside).tolist()
        return ids, scored


def _without_prefix(step: dict[str, Any]) -> dict[str, Any]:
    """Turn off the prefix space in one mapping of a tokenizer's JSON. In the vocabulary, "type" may be a token."""
    changes: dict[str, Any] = {"Metaspace": {"prepend_scheme": "never"}, "ByteLevel": {"add_prefix_space": False}}
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    return step | changes.get(str(step.get("type")), {})


def fit_to_row(dialogue: Dialogue, seq_len: int, too_long: str) -> Dialogue | None:
    """What --too-long makes of a dialogue. One that is truncated before its first response is dropped too."""
    ids, flags, size = dialogue
    if len(ids) <= seq_len or too_long == "split":
        return dialogue
    if too_long == "drop" or not (flags[:seq_len] & SCORED).any():
        return None
    return Dialogue(ids[:seq_len], flags[:seq_len], size * seq_len // len(ids))


def fit_to_rows(dialogues: list[Dialogue], seq_len: int, too_long: str) -> list[Dialogue]:
    """All of a record's dialogues, or none. A preference is also dropped if truncating has made its two alike."""
    fitted = list(filter(None, (fit_to_row(dialogue, seq_len, too_long) for dialogue in dialogues)))
    return fitted if len({dialogue.ids.tobytes() for dialogue in fitted}) == len(dialogues) else []
