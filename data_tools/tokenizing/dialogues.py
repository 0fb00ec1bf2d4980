"""Turns prompt/response pairs and chats into token ids, with the loss on the responses only."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from data_tools.common.records import AnyDialogue, Conversation, Pair
from data_tools.tokenizing.responses import render_chat
from data_tools.tokenizing.special_tokens import SpecialTokens, bos_id
from data_tools.tokenizing.templates import ChatTemplate
from data_tools.tokenizing.tokenizer import FastTokenizer

# The bits of a row's `flags` column.
SCORED = 1  # this token is a target
STARTS_DOCUMENT = 2  # an EOS may also stand inside a document, so it cannot mark the boundary


class Dialogue(NamedTuple):
    ids: np.ndarray
    flags: np.ndarray  # uint8, one for each id
    bytes: int  # of its text, in UTF-8


class DialogueEncoder:
    """A special token that a message spells out is tokenized as ordinary text, unless it `keeps_special`."""

    def __init__(self, tokenizer: FastTokenizer, keeps_special: bool = False) -> None:
        self._tokenizer, self._keeps_special = tokenizer, keeps_special
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it would trim the spaces off the offsets
        self._specials = SpecialTokens(tokenizer)
        self._bos, self._eos = bos_id(tokenizer), tokenizer.eos_token_id

    def encode(self, record: AnyDialogue) -> Dialogue:
        if isinstance(record, Pair):
            text, start = record.prompt + record.response, len(record.prompt)
            spelled = () if self._keeps_special else self._specials.pattern.finditer(text)
            cuts = sorted({start, *(token.start() + 1 for token in spelled)})  # apart, as they are in generation
            ids, scored = self._tokenize(text, [(start, len(text))], cuts)
            if self._bos is not None and ids[:1] != [self._bos]:
                ids, scored = [self._bos, *ids], [False, *scored]
            lacks_ending = not (record.response and ids[-1:] == [self._eos])
        else:
            text, responses, cuts, lacks_ending, _ = render_chat(
                self._template, Conversation.of(record), self._keeps_special
            )
            ids, scored = self._tokenize(text, responses, cuts)
        if lacks_ending:
            ids, scored = [*ids, self._eos], [*scored, True]
        flags = np.array(scored, np.uint8) * SCORED
        flags[0] = STARTS_DOCUMENT  # and never a target: nothing of its own document comes before it
        return Dialogue(np.array(ids, np.uint32), flags, len(text.encode()))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def _tokenize(self, text: str, responses: list[tuple[int, int]], cuts: list[int]) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is of a response. The text is tokenized in parts, so no token spans a cut."""
        is_response = np.zeros(len(text) + 1, bool)
        for start, end in responses:
            is_response[start:end] = True
        ids, scored = [], []
        for offset, stop in pairwise([0, *cuts, len(text)]):
            encoding = self._backend.encode(text[offset:stop], add_special_tokens=False)
            firsts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T + offset
            begins_inside, ends_inside = is_response[firsts], is_response[np.maximum(firsts, ends - 1)]
            for n in np.flatnonzero(begins_inside != ends_inside):
                token = text[firsts[n] : ends[n]]
                if self._specials.pattern.fullmatch(token.strip()):  # which has swallowed the white space beside it
                    begins_inside[n] = ends_inside[n] = is_response[ends[n] - len(token.lstrip())]
            ids += encoding.ids
            scored += (begins_inside | ends_inside).tolist()
        return ids, scored


def fit_to_row(dialogue: Dialogue, seq_len: int, too_long: str) -> Dialogue | None:
    """What --too-long makes of a dialogue. One that is truncated before its first response is dropped too."""
    ids, flags, size = dialogue
    if len(ids) <= seq_len or too_long == "split":
        return dialogue
    if too_long == "drop" or not (flags[:seq_len] & SCORED).any():
        return None
    return Dialogue(ids[:seq_len], flags[:seq_len], size * seq_len // len(ids))
