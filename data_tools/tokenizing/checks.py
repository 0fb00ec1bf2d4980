"""Checks each document against the tokenizer during the survey: chat templates, and spelled-out special tokens."""

from functools import cached_property
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.records import Chat, Conversation, Labelled, Pair, Record, dialogues_in, texts
from data_tools.filters.findings import Findings
from data_tools.inputs.dialogue_rows import ChatPairs
from data_tools.tokenizing.responses import RenderedChat, render_chat
from data_tools.tokenizing.special_tokens import SpecialTokens, bos_id
from data_tools.tokenizing.templates import ChatTemplate
from data_tools.tokenizing.tokenizer import FastTokenizer


class TextChecks:
    def __init__(self, tokenizer: FastTokenizer, keeps_special: bool, pair_format: str) -> None:
        if pair_format == "chat" and not tokenizer.chat_template:
            raise InputError(
                "--pair-format chat needs a chat template, and the tokenizer has none. Add --chat-template."
            )
        self.tokenizer, self.keeps_special, self.pair_format = tokenizer, keeps_special, pair_format
        self._specials = SpecialTokens(tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextChecks, (self.tokenizer, self.keeps_special, self.pair_format)

    def __repr__(self) -> str:
        """Everything that its findings depend on, since this is part of the work folder's keys."""
        tokenizer = self.tokenizer
        tokens = self._specials.all, tokenizer.bos_token, tokenizer.eos_token
        return f"TextChecks{(tokenizer.chat_template, *tokens, self.keeps_special)}"

    @property
    def chat_pairs(self) -> ChatPairs:
        if self.pair_format == "plain" or not self.tokenizer.chat_template:
            return "none"
        return "all" if self.pair_format == "chat" else "questions"

    def __call__(self, record: Record, file: str, place: str, found: Findings) -> None:
        """Add to what is `found`. Raises `Unusable` for a chat that the template cannot show."""
        if isinstance(record, str):
            if spelled := self._specials.spelled_in(record):
                found.spelled.update(spelled)
            return
        if isinstance(record, Labelled):  # tokenized as `tokenizer(text)` does, which keeps special tokens
            return
        chats = [Conversation.of(each) for each in dialogues_in(record) if not isinstance(each, Pair)]
        for rendered in [render_chat(self._template, chat, self.keeps_special) for chat in chats]:
            self._see_chat(rendered, f"{file}, {place}", found)
        first = next(iter(dialogues_in(record)), record)
        is_markup = self._template.parses if isinstance(first, Chat | Conversation) else lambda _: False
        for text in texts(record):
            found.spelled.update(token for token in self._specials.spelled_in(text) if not is_markup(token))
        if isinstance(first, Pair):
            found.pairs += 1
            found.joined_pairs += all(edge.strip() for edge in (first.prompt[-1:], first.response[:1]))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _see_chat(self, chat: RenderedChat, place: str, found: Findings) -> None:
        bos = self.tokenizer.bos_token
        found.chats += 1
        found.chats_with_bos += bos is not None and chat.text.startswith(bos)
        found.unended_chats += chat.lacks_ending
        for omission in chat.omissions:
            found.omit(omission, place)
        if found.with_alphabet:
            found.alphabet.update(chat.text)


def first_id(tokenizer: FastTokenizer, found: Findings) -> int | None:
    """The BOS that the tokenizer adds to a text, if every document will begin with it."""
    return None if found.token_file or found.chats_with_bos < found.chats else bos_id(tokenizer)
