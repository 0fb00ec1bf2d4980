"""What the survey learns of the documents that it keeps. The findings of separate chunks add up."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields

from data_tools.common.records import AnyDialogue, Labelled, Preference, Record, TokenFile, texts

_MOST_OMISSIONS = 20  # kinds of them, as the fields of messages may have any names


@dataclass
class Findings:
    with_alphabet: bool = False
    kinds: set[str] = field(default_factory=set)
    alphabet: set[str] = field(default_factory=set)  # also of the chats as the template writes them
    token_file: str | None = None  # the name of one, if there are any
    spelled: Counter[str] = field(default_factory=Counter)  # special tokens in the texts
    omissions: Counter[str] = field(default_factory=Counter)  # the chats of which the template leaves out each thing
    first_places: dict[str, str] = field(default_factory=dict)  # of each omission
    pairs: int = 0
    joined_pairs: int = 0
    chats: int = 0
    unended_chats: int = 0
    chats_with_bos: int = 0

    def see(self, record: Record) -> None:
        self.kinds.add("text" if isinstance(record, str) else _kind(record))
        if self.with_alphabet:
            for text in texts(record):
                self.alphabet.update(text)
        if isinstance(record, TokenFile):
            self.token_file = record.name

    def omit(self, omission: str, place: str, count: int = 1) -> None:
        if omission in self.omissions or len(self.omissions) < _MOST_OMISSIONS:
            self.omissions[omission] += count
            self.first_places.setdefault(omission, place)

    def add(self, other: "Findings") -> None:
        self.kinds |= other.kinds
        self.alphabet |= other.alphabet
        self.token_file = other.token_file or self.token_file
        self.spelled += other.spelled
        for omission, count in other.omissions.items():
            self.omit(omission, other.first_places[omission], count)
        for count_name in (each.name for each in fields(self) if each.type is int):
            setattr(self, count_name, getattr(self, count_name) + getattr(other, count_name))


# Adds to the findings what a tokenizer makes of a record, given its file and place. It may raise `Unusable`.
Inspect = Callable[[Record, str, str, Findings], None]


def _kind(record: Record) -> str:
    if isinstance(record, Labelled) and record.second_text is not None:
        return "text pair"
    if isinstance(record, Preference):
        return "preference"
    return "dialogue" if isinstance(record, AnyDialogue) else "text"
