"""Finds where each message of a chat lands in the template's text.

A template may move, trim or drop a message, and render a turn differently once a later one exists. So the whole chat is
rendered with a short code word inside each field. The words are then taken out, and their places kept.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from data_tools.inputs.messages import REASONING, Turn
from data_tools.tokenizing.templates import ChatTemplate

# Where in a field its word goes, and whether the names of tools get one. A word must not change what the template does,
# and some look at how a text ends, or look a name up.
Placement = tuple[Literal["end", "start"], bool]
PLACEMENTS: list[Placement] = [("end", True), ("end", False), ("start", True), ("start", False)]

_CLOSING_TAGS = re.compile(r"\s*(?:>[^<>\s]{1,40}<\s*)*")  # matched against the reversed text
_FIRST_WORD = re.compile(r"(?:\s|<[^<>\s]{1,40}>)*[^\s<]")


class Anchor(NamedTuple):
    turn: int
    field: str
    before: str  # the field's text up to the code word
    after: str


class Anchored(NamedTuple):
    text: str
    places: dict[int, int]  # where in the text each anchor first is, by its number
    cuts: list[int]  # a place inside each special token that a message spells out


@dataclass
class AnchoredChat:
    template: ChatTemplate
    code: str  # what the words begin with; the chat's text does not hold it
    placement: Placement
    keeps_special: bool
    anchors: list[Anchor] = field(default_factory=list)
    messages: list[Turn] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)

    def fill(self, messages: Sequence[Turn], variables: dict[str, Any]) -> "AnchoredChat":
        self.messages = [self._escaped(self._anchored(turn, message)) for turn, message in enumerate(messages)]
        self.variables = self._escaped(variables)
        return self

    def render(self, turns: int | None = None, awaits_response: bool = False) -> Anchored:
        """The text of the first `turns` messages, without the code words."""
        rendered = self.template.render(self.messages[:turns], self.variables, awaits_response)
        first, *rest = re.split(rf"{self.code}(\d*)z", rendered)
        places: dict[int, int] = {}
        length, cuts = len(first), []
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            if number:
                places.setdefault(int(number), length)
            else:
                cuts.append(length)
            length += len(text)
        return Anchored(first + "".join(rest[1::2]), places, cuts)

    def _anchored(self, turn: int, message: Turn) -> Turn:
        anchored = message | {name: self._with_word(turn, name, message[name]) for name in REASONING if name in message}
        anchored["content"] = self._with_word(turn, "content", message["content"])
        if "tool_calls" in message and self.placement[1]:
            anchored["tool_calls"] = [
                call | {"function": call["function"] | {"name": self._word_after(turn, call["function"]["name"])}}
                for call in message["tool_calls"]
            ]
        return anchored

    def _with_word(self, turn: int, name: str, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
            return [part | {"text": self._with_word(turn, name, part["text"])} for part in value]
        if not isinstance(value, str) or not value.strip():
            return value
        if self.placement[0] == "start" and (word := _FIRST_WORD.match(value)):
            place = word.end()
        else:
            closing = _CLOSING_TAGS.match(value[::-1])
            place = len(value) - (closing.end() if closing else 0) or len(value.rstrip())
        return value[:place] + self._word(Anchor(turn, name, value[:place], value[place:])) + value[place:]

    def _word_after(self, turn: int, name: str) -> str:
        return name + self._word(Anchor(turn, "tool_calls", name, ""))

    def _word(self, anchor: Anchor) -> str:
        self.anchors.append(anchor)
        return f"{self.code}{len(self.anchors) - 1}z"

    def _escaped(self, value: Any) -> Any:
        """Break up each special token that a text spells out, with a code word that has no number."""
        if self.keeps_special:
            return value
        if isinstance(value, str):
            return self.template.specials.pattern.sub(self._cut, value)
        if isinstance(value, dict):
            return {key: self._escaped(inner) for key, inner in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _cut(self, token: re.Match[str]) -> str:
        return token[0] if self.template.parses(token[0]) else f"{token[0][0]}{self.code}z{token[0][1:]}"


def unused_code(text: str) -> str:
    """A prefix for code words that the text lacks. Plain letters pass unchanged through filters such as `tojson`."""
    longest = max((len(found) for found in re.findall("xq+", text)), default=2)
    return "x" + "q" * longest
