"""Turns a row with a chosen and a rejected answer into a record."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import commonprefix

from data_tools.common.errors import Unusable
from data_tools.common.records import AnyDialogue, Chat, Conversation, Message, Pair, Preference
from data_tools.inputs.dialogue_rows import SYSTEMS, DialogueReader, parsed
from data_tools.inputs.values import Values, as_text, is_blank, normalized, value_of

ANSWERS = [("chosen", "rejected"), ("chosen_response", "rejected_response"), ("chosen_messages", "rejected_messages")]
# Of these columns, the first that a row has is read.
PROMPTS = ["prompt", "instruction", "question", "query", "conversations", "messages", "input", "problem", "context"]

_SPEAKER = re.compile(r"(?:\A\s*|(?:\r?\n){2})(Human|Assistant):")  # in a transcript of Anthropic's HH
_NAME_THE_PROMPT = "Name its column with --prompt-field, --response-field and --rejected-field"


@dataclass(frozen=True)
class PreferenceReader:
    dialogues: DialogueReader

    def with_prompt(self, prompt: str, chosen: str, rejected: str, values: Values) -> Preference:
        asked, answers = value_of(prompt, values), {name: value_of(name, values) for name in (chosen, rejected)}
        if is_blank(asked):
            return self.whole(chosen, rejected, values)
        if _awaits_assistant(asked) and all(isinstance(parsed(answer), str) for answer in answers.values()):
            return self.whole(chosen, rejected, {name: asked + answer for name, answer in answers.items()})
        sides = [self.dialogues.pair(prompt, name, values) for name in answers]
        has_system = self.dialogues.chat_pairs != "none" and any(normalized(name) in SYSTEMS for name in values)
        if has_system or isinstance(sides[0], Pair) != isinstance(sides[1], Pair):  # as if one answer is a message
            as_chats = replace(self.dialogues, chat_pairs="all")
            sides = [as_chats.pair(prompt, name, values) for name in (chosen, rejected)]
        return _preference(*sides)

    def whole(self, chosen: str, rejected: str, values: Values) -> Preference:
        """Read a row without a prompt column. The prompt is what the two sides begin with."""
        names = chosen, rejected
        if any(isinstance(parsed(value_of(name, values)), list | dict) for name in names):
            return _preference(*(self.dialogues.chat(name, values, adds_chosen=False) for name in names))
        texts = [as_text(name, value_of(name, values)) for name in names]
        shared = commonprefix(texts)
        speakers = list(_SPEAKER.finditer(shared)) if _SPEAKER.match(shared) else []
        answering = [speaker.end() for speaker in speakers if speaker[1] == "Assistant"]
        if answering and self.dialogues.chat_pairs != "none":
            messages = _transcript(shared[: answering[-1]])[:-1]
            return _preference(*(Chat((*messages, Message("assistant", t[answering[-1] :].strip()))) for t in texts))
        end = answering[-1] if answering else _before_last_space(shared)
        if not end and texts[0] != texts[1]:
            raise Unusable(f"it has no prompt, and '{chosen}' and '{rejected}' do not begin with one", _NAME_THE_PROMPT)
        if not answering and len(values) > len(names):
            self.dialogues.use.warn(
                f"The prompt is taken to be what '{chosen}' and '{rejected}' begin with. If another column holds it, "
                "give --prompt-field, --response-field and --rejected-field."
            )
        return Preference(*(Pair(text[:end], text[end:]) for text in texts))


def _awaits_assistant(prompt: object) -> bool:
    return isinstance(prompt, str) and bool(_SPEAKER.match(prompt)) and prompt.rstrip().endswith("Assistant:")


def _before_last_space(text: str) -> int:
    """Where the last white space begins, since a space belongs to the token of the word after it."""
    spaces = list(re.finditer(r"\s+", text))
    return spaces[-1].start() if spaces else len(text) * (not text.isascii())  # some scripts have no spaces


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return [Message(role, said.strip()) for role, said in zip(roles, parts[1::2], strict=True)]


def _preference(chosen: AnyDialogue, rejected: AnyDialogue) -> Preference:
    """The messages that both chats begin with are their prompt, so none of those is scored."""
    if isinstance(chosen, Pair) or isinstance(rejected, Pair) or chosen == rejected:
        return Preference(chosen, rejected)
    chats = Conversation.of(chosen), Conversation.of(rejected)
    both = zip(chats[0].messages, chats[1].messages, strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], both))
    if any(chat.scored and chat.scored[-1] < shared for chat in chats):
        raise Unusable("its two chats do not differ in an answer")
    if any(chat.messages[shared]["role"] != "assistant" for chat in chats if chat.scored):
        raise Unusable("its two chats differ before their answers, so they do not answer the same prompt")
    if not shared:
        raise Unusable("it has no prompt, as its two chats begin with their answers", _NAME_THE_PROMPT)
    if (last := chats[0].messages[shared - 1])["role"] == "assistant":
        if not any(chat.messages[shared:] == (last,) for chat in chats):
            raise Unusable("its prompt ends with an answer already", "End it with the turn that is to be answered")
        return _preference(*(_without(chat, shared - 1) for chat in chats))  # the prompt repeats one of the two
    return Preference(*(replace(chat, scored=tuple(n for n in chat.scored if n >= shared)) for chat in chats))


def _without(chat: Conversation, number: int) -> Conversation:
    scored = tuple(n - 1 for n in chat.scored if n > number)
    return replace(chat, messages=(*chat.messages[:number], *chat.messages[number + 1 :]), scored=scored)
