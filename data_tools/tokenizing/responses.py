"""Finds the assistant's responses in the text of a chat.

A response is what the model would have to write: from the end of the template's generation prompt to the token that
ends the turn.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from data_tools.common.errors import Unusable
from data_tools.common.records import Conversation, strings_in
from data_tools.inputs.messages import REASONING, Turn
from data_tools.tokenizing.anchors import PLACEMENTS, Anchored, AnchoredChat, unused_code
from data_tools.tokenizing.templates import ChatTemplate

_OTHER_TEMPLATE = "Give a --chat-template that has a place for it, or remove it"
_WORD = re.compile(r"<[^<>\s]{1,40}>|(\w+)")  # and not a tag, which templates rewrite
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")

Span = tuple[int, int]  # of characters


class RenderedChat(NamedTuple):
    text: str  # as `apply_chat_template` gives it
    responses: list[Span]  # the stretches to score
    cuts: list[int]  # a place inside each special token that a message spells out
    lacks_ending: bool  # whether the text ends with a response that no token ends
    omissions: list[str]  # what the template leaves out


def render_chat(template: ChatTemplate, chat: Conversation, keeps_special: bool = False) -> RenderedChat:
    """Raises `Unusable` if the template refuses the chat, or shows none of what is to be learned."""
    return template.try_forms(chat.messages, lambda form: _rendered(template, form, chat, keeps_special))


def _rendered(template: ChatTemplate, messages: list[Turn], chat: Conversation, keeps_special: bool) -> RenderedChat:
    text = template.render(messages, chat.variables)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Unusable(f"it holds {text[error.start]!a}, which is half of a surrogate pair") from None
    finder = _Finder(*_anchored(template, messages, chat.variables, text, keeps_special))
    found = {turn: finder.response(turn) for turn, message in enumerate(messages) if message["role"] == "assistant"}
    for turn in chat.scored:
        for name in (call["function"]["name"] for call in messages[turn].get("tool_calls", ())):
            if name not in finder.text_of(found[turn]):
                raise Unusable(f"the chat template leaves out the call of the tool '{name}'", _OTHER_TEMPLATE)
    responses = [span for turn in chat.scored for span in found[turn]]
    if not responses:
        raise Unusable("the chat template leaves out the assistant's answer", _OTHER_TEMPLATE)
    finder.check_nothing_else_is_in(responses)
    lacks_ending = finder.lacks_ending and responses[-1][1] == len(text)
    if template.marks_responses:
        marked = template.marked_responses(messages, chat.variables)
        responses = _overlapping(marked, responses) or responses
    omissions = [*finder.omissions(found), *_unused_fields(template, messages, chat.variables, text)]
    return RenderedChat(text, responses, finder.whole.cuts, lacks_ending, list(dict.fromkeys(omissions)))


def _anchored(
    template: ChatTemplate, messages: list[Turn], variables: dict[str, Any], text: str, keeps_special: bool
) -> tuple[AnchoredChat, Anchored]:
    code = unused_code(text)
    for placement in PLACEMENTS:
        chat = AnchoredChat(template, code, placement, keeps_special).fill(messages, variables)
        with suppress(Unusable):
            if (whole := chat.render()).text == text:
                return chat, whole
    raise Unusable("the chat template rewrites the messages, so the assistant's cannot be found in its text")


class _Finder:
    """Locates responses in a rendered chat. Call `response` for each of the assistant's turns, in order."""

    def __init__(self, chat: AnchoredChat, whole: Anchored) -> None:
        self.chat, self.whole, self.text = chat, whole, whole.text
        self.lacks_ending = False
        self._of_turn: dict[int, list[int]] = defaultdict(list)  # the numbers of each turn's anchors
        for number, anchor in enumerate(chat.anchors):
            self._of_turn[anchor.turn].append(number)
        self._endings = re.compile("|".join(map(re.escape, chat.template.turn_endings)) or "(?!)")
        self._spelled = {cut - 1 for cut in whole.cuts}
        self._previous_end = 0
        # What was found between like messages, so that a long chat is not rendered again for every turn.
        self._prompts: dict[tuple[Any, ...], tuple[str, str]] = {}
        self._closings: dict[str, str] = {}

    def response(self, turn: int) -> list[Span]:
        """A turn's spans: none if the template omits the turn, and two if it puts a tool's result inside."""
        own, places = self._shown(turn), self.whole.places
        if self._of_turn[turn] and not own:
            return []
        interruption = self._next_message(turn, places[own[0]] if own else self._previous_end)
        first, rest = [n for n in own if places[n] <= interruption], [n for n in own if places[n] > interruption]
        start = self._start(turn, first)
        spans = [(start, self._end(turn, first, start))]
        if rest and (resumed := self._beginning(rest[0])) is not None:
            spans.append((resumed, self._end(turn, rest, resumed)))
        self._previous_end = spans[-1][1]
        return spans

    def text_of(self, spans: list[Span]) -> str:
        return " ".join(self.text[start:end] for start, end in spans)

    def check_nothing_else_is_in(self, responses: list[Span]) -> None:
        anchors, messages = self.chat.anchors, self.chat.messages
        others = sorted(at for n, at in self.whole.places.items() if messages[anchors[n].turn]["role"] != "assistant")
        if any(bisect_right(others, start) < bisect_right(others, end) for start, end in responses):
            raise Unusable("the chat template puts another's message inside the assistant's turn")

    def omissions(self, responses: dict[int, list[Span]]) -> list[str]:
        found = []
        for number, (turn, name, before, after) in enumerate(self.chat.anchors):
            if number not in self.whole.places:
                part = "text" if name == "content" else f"field '{name}'"
                found.append(f"the {part} of a message with the role '{self.chat.messages[turn]['role']}'")
            elif responses.get(turn) and name == "content" and self._beginning(number) is None:
                shown = set(_WORD.findall(self.text_of(responses[turn])))
                if not shown.issuperset(filter(None, _WORD.findall(before + after))):
                    found.append("a part of an answer, such as the reasoning of an earlier turn")
        return found

    def _next_message(self, turn: int, place: int) -> int:
        """The first anchor after `place` of a later turn than this, or the text's end."""
        later = (self.whole.places[n] for after in range(turn + 1, len(self.chat.messages)) for n in self._shown(after))
        return next((each for each in later if each > place), len(self.text))

    def _shown(self, turn: int) -> list[int]:
        """The turn's anchors that are in the text, in the order in which they stand there."""
        places = self.whole.places
        return sorted((number for number in self._of_turn[turn] if number in places), key=places.__getitem__)

    def _beginning(self, number: int) -> int | None:
        """Where an anchor's field begins, if the template shows it as it is."""
        before, place = self.chat.anchors[number].before.lstrip(), self.whole.places[number]
        return place - len(before) if self.text.endswith(before, 0, place) else None

    def _start(self, turn: int, own: list[int]) -> int:
        beginning = self._beginning(own[0]) if own else None
        with suppress(Unusable):  # a template may refuse to prompt for a turn that follows the assistant's own
            if turn and (prompted := self._after_the_prompt(turn)):
                start, is_whole = prompted
                if start >= self._previous_end and (not own or start <= self.whole.places[own[0]]):
                    return start if is_whole or beginning is None else min(start, beginning)
        if turn and self.chat.messages[turn - 1]["role"] == "assistant" and beginning is None:
            return self._previous_end
        if beginning is None:
            raise Unusable("the start of an assistant's turn cannot be found in the chat template's text")
        return beginning

    def _after_the_prompt(self, turn: int) -> tuple[int, bool] | None:
        """How far the text agrees with the turn's generation prompt, and whether that is to the prompt's end."""
        earlier = (number for before in range(turn - 1, -1, -1) for number in reversed(self._shown(before)))
        number = next(earlier, None)
        anchor, place = (None, 0) if number is None else (self.chat.anchors[number], self.whole.places[number])
        key = (self.chat.messages[turn - 1]["role"], anchor and (turn - anchor.turn, anchor.field, anchor.after))
        known = self._prompts.get(key)
        if not (known and self.text.startswith(known[1], place)):
            prompt = self._following(number, turn, awaits_response=True)
            shared = self._shared(prompt, place)
            # Only the prompt's own part may differ, as where it opens the reasoning and this turn has none.
            if shared != prompt and len(shared) < len(commonprefix([prompt, self._following(number, turn)])):
                return None
            known = self._prompts[key] = prompt, shared
        shared = self._shared(known[0], place)
        is_whole = shared == known[0]
        return place + len(shared if is_whole else _HALF_A_TAG.sub("", shared)), is_whole

    def _end(self, turn: int, own: list[int], start: int) -> int:
        place = self.whole.places[own[-1]] if own else start
        for ending in self._endings.finditer(self.text, place, self._next_message(turn, place)):
            if ending.start() not in self._spelled:
                return ending.end()
        if turn == len(self.chat.messages) - 1:
            self.lacks_ending = True
            return len(self.text)
        if not own:
            return start
        anchor = self.chat.anchors[own[-1]]
        if anchor.field != "content" or "tool_calls" in self.chat.messages[turn] or anchor.after not in self._closings:
            self._closings[anchor.after] = self._following(own[-1], turn + 1)
        return place + len(_HALF_A_TAG.sub("", self._shared(self._closings[anchor.after], place)).rstrip())

    def _following(self, number: int | None, turns: int, awaits_response: bool = False) -> str:
        """What follows an anchor when the chat stops after so many turns."""
        part = self.chat.render(turns, awaits_response)
        if number is not None and number not in part.places:
            raise Unusable("the chat template shows a message only once later ones follow it")
        return part.text[0 if number is None else part.places[number] :]

    def _shared(self, text: str, place: int) -> str:
        return commonprefix([text, self.text[place : place + len(text)]])


def _overlapping(spans: list[Span], others: list[Span]) -> list[Span]:
    return [(start, end) for start, end in spans if any(start < last and first < end for first, last in others)]


def _unused_fields(template: ChatTemplate, messages: list[Turn], variables: dict[str, Any], text: str) -> list[str]:
    """The fields without an anchor that the template never reads or shows."""
    anchored = {"role", "content", "tool_calls", *REASONING}
    names = [name for message in messages for name in message if name not in anchored]
    unused = [f"the field '{name}' of a message" for name in names if name not in template.words]
    for name, value in variables.items():
        strings = list(strings_in(value))
        if name not in template.words or (name in ("tools", "documents") and not any(s in text for s in strings)):
            unused.append(f"the field '{name}'")
    return unused
