"""The kinds of document that the readers produce. Each is called a record."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

Chunk = TypeVar("Chunk", str, np.ndarray)


@dataclass(frozen=True)
class LongText:
    """A document too long to hold in memory. Each call of `chunks` reads it again from its start."""

    chunks: Callable[[], Iterator[str]]


class Pair(NamedTuple):
    prompt: str
    response: str


class Message(NamedTuple):
    role: str  # system, user, assistant, or another that the chat template knows
    content: str


class Chat(NamedTuple):
    messages: tuple[Message, ...]  # at least one is the assistant's


@dataclass(frozen=True)
class Conversation:
    """A chat that has more than roles and texts: tools, reasoning, or answers that are not to be learned."""

    messages: tuple[dict[str, Any], ...]  # as a chat template takes them
    scored: tuple[int, ...]  # the numbers of the assistant's messages that are learned
    variables: dict[str, Any] = field(default_factory=dict)  # the template's other arguments, such as `tools`

    @classmethod
    def of(cls, chat: "Chat | Conversation") -> "Conversation":
        if isinstance(chat, Conversation):
            return chat
        scored = tuple(number for number, message in enumerate(chat.messages) if message.role == "assistant")
        return cls(tuple(message._asdict() for message in chat.messages), scored)

    def simplified(self) -> "Chat | Conversation":
        """A `Chat` if that says the same. Its hash decides its split, and must stay what it was in every release."""
        chat = Chat(tuple(Message(message["role"], message["content"]) for message in self.messages))
        is_text = all(isinstance(message.content, str) for message in chat.messages)
        return chat if is_text and Conversation.of(chat) == self else self


AnyDialogue = Pair | Chat | Conversation


@dataclass(frozen=True)
class Preference:
    """Two dialogues with the same prompt."""

    chosen: AnyDialogue
    rejected: AnyDialogue

    @property
    def is_tie(self) -> bool:
        """White space at the end of a text does not count."""
        return _trimmed(self.chosen) == _trimmed(self.rejected)

    @property
    def prompt(self) -> str:
        if isinstance(self.chosen, Pair):
            return self.chosen.prompt
        chat = Conversation.of(self.chosen)
        return "".join(strings_in([message["content"] for message in chat.messages[: min(chat.scored, default=-1)]]))


def _trimmed(side: AnyDialogue) -> list[Any]:
    if isinstance(side, Pair):
        return [text.rstrip() for text in side]
    messages = Conversation.of(side).messages
    return [message | {"content": str(message["content"]).rstrip()} for message in messages]


Answered = AnyDialogue | Preference  # the records that are never cut


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str
    where: str = ""  # its file and row, for a message
    is_extra: bool = False  # from a training input after the first, so never held out
    second_text: str | None = None  # of a pair, such as a premise's hypothesis


@dataclass(frozen=True)
class TokenFile:
    """Ids that are already tokenized, to be taken as they are. Each call of `chunks` reads them again."""

    name: str
    chunks: Callable[[], Iterator[np.ndarray]]


Record = str | LongText | Answered | Labelled | TokenFile


class Document(NamedTuple):
    split: str
    record: Record


def texts(record: Record) -> Iterable[str]:
    """The text of a record, as one or more strings."""
    if isinstance(record, str):
        return [record]
    if isinstance(record, LongText):
        return record.chunks()
    if isinstance(record, Labelled):
        return [record.text] if record.second_text is None else [record.text, record.second_text]
    if isinstance(record, Preference):
        return [*texts(record.chosen), *texts(record.rejected)]
    if isinstance(record, Conversation):
        said = [value for message in record.messages for key, value in message.items() if key != "role"]
        return list(strings_in([said, record.variables]))
    if isinstance(record, Chat):
        return [message.content for message in record.messages]
    return record if isinstance(record, Pair) else []


def dialogues_in(record: Record) -> list[AnyDialogue]:
    if isinstance(record, Preference):
        return [record.chosen, record.rejected]
    return [record] if isinstance(record, AnyDialogue) else []


def strings_in(value: Any) -> Iterator[str]:
    """The strings in a JSON value, without its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def slice_record(record: Record, start: int, stop: int) -> Record:
    """A non-empty range of a record's characters or ids. A dialogue or a labelled text stays whole."""
    if isinstance(record, str):
        return record[start:stop]
    if isinstance(record, LongText):
        return LongText(_sliced(record.chunks, start, stop))
    if isinstance(record, TokenFile):
        return TokenFile(record.name, _sliced(record.chunks, start, stop))
    return record


def _sliced(chunks: Any, start: int, stop: int) -> Callable[[], Iterator[Any]]:
    """Chunks that can be read from the middle have `between`."""
    return chunks.between(start, stop) if hasattr(chunks, "between") else lambda: _between(chunks(), start, stop)


def _between(chunks: Iterable[Chunk], start: int, stop: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if start < len(chunk):
            yield chunk[max(start, 0) : stop]
        start, stop = start - len(chunk), stop - len(chunk)
        if stop <= 0:
            return
