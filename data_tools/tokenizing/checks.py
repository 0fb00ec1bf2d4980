"""What the survey learns by holding each document against the tokenizer, before any is tokenized."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from data_tools.common.errors import InputError, Unusable
from data_tools.common.records import Chat, Conversation, Labelled, Pair, Record, TokenFile, dialogues_in, texts
from data_tools.inputs.dialogue_rows import ChatPairs
from data_tools.tokenizing.responses import RenderedChat, render_chat
from data_tools.tokenizing.special_tokens import SpecialTokens, bos_id
from data_tools.tokenizing.templates import ChatTemplate
from data_tools.tokenizing.tokenizer import FastTokenizer

_MOST_KINDS = 20  # of omission, as the fields of messages may have any names


class TextChecks:
    def __init__(self, tokenizer: FastTokenizer, keeps_special: bool, pair_format: str) -> None:
        if pair_format == "chat" and not tokenizer.chat_template:
            raise InputError(
                "--pair-format chat needs a chat template, and the tokenizer has none. Add --chat-template."
            )
        self.tokenizer, self.keeps_special, self.pair_format = tokenizer, keeps_special, pair_format
        self._specials = SpecialTokens(tokenizer)
        self._refused: dict[str, Unusable] = {}
        self._is_surveyed = False
        self._latest: tuple[Record, list[RenderedChat], str] | None = None
        self._reset()

    def _reset(self) -> None:
        self.spelled: Counter[str] = Counter()  # special tokens in the texts
        self.omissions: Counter[str] = Counter()  # the chats of which the template leaves out each thing
        self.first_places: dict[str, str] = {}  # of each omission
        self.alphabet: set[str] = set()  # of the chats as the template writes them
        self.has_pairs = self.has_token_files = False
        self.joined_pairs = self.unended_chats = self.chats = self.chats_with_bos = 0

    @property
    def chat_pairs(self) -> ChatPairs:
        if self.pair_format == "plain" or not self.tokenizer.chat_template:
            return "none"
        return "all" if self.pair_format == "chat" else "questions"

    def first_id(self, tokenizer: FastTokenizer) -> int | None:
        """The BOS that the final tokenizer adds to a text, if every document will begin with it."""
        return None if self.has_token_files or self.chats_with_bos < self.chats else bos_id(tokenizer)

    @contextmanager
    def surveying(self, with_alphabet: bool) -> Iterator[Callable[[Record], None]]:
        """Gives the function to show each kept document to. Later passes refuse the same chats without rendering."""
        self._reset()
        self._with_alphabet, self._is_surveyed = with_alphabet, False
        yield self._observe
        self._is_surveyed = True

    def check(self, record: Record, place: str) -> None:
        """Raise `Unusable` for a chat that the template cannot show, while its file and line are known."""
        if place in self._refused:
            raise Unusable(*self._refused[place].args)
        if self._is_surveyed:
            return
        chats = [Conversation.of(each) for each in dialogues_in(record) if not isinstance(each, Pair)]
        if chats and all(chat.scored for chat in chats):
            try:
                self._latest = record, [render_chat(self._template, chat, self.keeps_special) for chat in chats], place
            except Unusable as error:
                self._refused[place] = Unusable(*error.args)  # without its traceback, which holds the chat
                raise

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _observe(self, record: Record) -> None:
        if isinstance(record, Labelled):  # tokenized as `tokenizer(text)` does, which keeps special tokens
            return
        first = record if isinstance(record, str) else next(iter(dialogues_in(record)), record)
        for text in texts(record):
            if found := self._specials.spelled_in(text):
                is_markup = self._template.parses if isinstance(first, Chat | Conversation) else lambda _: False
                self.spelled.update(token for token in found if not is_markup(token))
        if isinstance(first, TokenFile):
            self.has_token_files = True
        elif isinstance(first, Pair):
            self.has_pairs = True
            self.joined_pairs += all(edge.strip() for edge in (first.prompt[-1:], first.response[:1]))
        elif self._latest and self._latest[0] is record:
            for chat in self._latest[1]:
                self._observe_chat(chat, self._latest[2])

    def _observe_chat(self, chat: RenderedChat, place: str) -> None:
        bos = self.tokenizer.bos_token
        self.chats += 1
        self.chats_with_bos += bos is not None and chat.text.startswith(bos)
        self.unended_chats += chat.lacks_ending
        for omission in chat.omissions:
            if omission in self.omissions or len(self.omissions) < _MOST_KINDS:
                self.omissions[omission] += 1
                self.first_places.setdefault(omission, place)
        if self._with_alphabet:
            self.alphabet.update(chat.text)
