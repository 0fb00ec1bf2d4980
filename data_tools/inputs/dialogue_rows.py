"""Turns a row that holds a pair or a chat into a record, with the columns that go with it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from data_tools.common.errors import Unusable
from data_tools.common.records import AnyDialogue, Conversation, Pair
from data_tools.inputs.messages import Turn, is_false, is_message, read_messages, read_tools
from data_tools.inputs.values import FieldUse, Values, as_json, as_text, normalized, text_of, value_of

# Which pairs of texts are read as a user's turn and the answer to it. The others are one text that continues another.
ChatPairs = Literal["none", "questions", "all"]

QUESTIONS = ("instruction", "question", "query")
_CONTEXTS = ("input", "context")  # what a question is about, as in Alpaca and Dolly
SYSTEMS = ("system", "system_prompt")
_VERDICTS = ("label", "kto_tag", "weight")
COMPANIONS = (*_CONTEXTS, *SYSTEMS, *_VERDICTS, "tools", "functions", "history", "documents", "chat_template_kwargs")
_MESSAGES = re.compile(r'\[?\s*\{\s*"(role|content|from|value)"')

Turns = list[tuple[Turn, bool]]  # each message, and whether it is to be learned


@dataclass(frozen=True)
class DialogueReader:
    use: FieldUse
    chat_pairs: ChatPairs

    def chat(self, name: str, values: Values, adds_chosen: bool = True) -> AnyDialogue:
        turns = read_messages(name, value_of(name, values))
        is_answered = turns and turns[-1][0]["role"] == "assistant"
        if adds_chosen and not is_answered and (chosen := self.use.optional(values, "chosen")):
            turns = _answered(turns, "chosen", chosen)
        if not any(message["role"] == "assistant" for message, _ in turns):
            raise Unusable(f"'{name}' has no message from the assistant, so nothing to learn")
        return self._conversation(turns, values)

    def pair(self, prompt: str, response: str, values: Values) -> AnyDialogue:
        """Either half may be text, or messages as in TRL's datasets."""
        asked, answer = (parsed(value_of(name, values)) for name in (prompt, response))
        if isinstance(asked, list | dict):
            return self._conversation(_answered(read_messages(prompt, asked), response, answer), values)
        text, is_question = as_text(prompt, asked), normalized(prompt) in QUESTIONS
        if is_question:
            contexts = [name for name in values if normalized(name) in _CONTEXTS and name != response]
            self.use.read(*contexts)
            text = "\n\n".join([text, *(text_of(name, values) for name in contexts if values[name])])
        is_chat = self.chat_pairs == "all" or (self.chat_pairs == "questions" and is_question)
        if is_chat or isinstance(answer, list | dict):
            turns = self._history(values) + _answered([(_turn("user", text), False)], response, answer)
            return self._conversation(turns, values)
        pair = Pair(text, as_text(response, answer))
        return Conversation((_turn("user", text), _turn("assistant", answer)), ()) if self._is_bad(values) else pair

    def question(self, name: str, values: Values, is_chat: bool) -> str | list[Turn]:
        """A prompt that has no answer yet, as text or as messages."""
        asked = parsed(value_of(name, values))
        if is_chat or isinstance(asked, list | dict):
            turns = read_messages(name, asked)
        elif self.chat_pairs == "all":
            turns = [*self._history(values), (_turn("user", as_text(name, asked)), False)]
        else:
            return as_text(name, asked)
        return [message for message, _ in self._with_system(turns, values)] if turns else []

    def _conversation(self, turns: Turns, values: Values) -> AnyDialogue:
        turns = self._with_system(turns, values)
        wanted = () if self._is_bad(values) else tuple(n for n, (_, is_wanted) in enumerate(turns) if is_wanted)
        return Conversation(tuple(message for message, _ in turns), wanted, self.variables(values)).simplified()

    def _with_system(self, turns: Turns, values: Values) -> Turns:
        system = self.use.optional(values, *SYSTEMS)
        if system and turns[0][0]["role"] != "system":
            turns = [(_turn("system", as_text("system", system)), False), *turns]
        elif system and turns[0][0]["content"] != system:
            raise Unusable("it has both a `system` field and another system message", "Remove one of them")
        return turns

    def _is_bad(self, values: Values) -> bool:
        """Whether the row is marked as an answer to avoid. A label that is a number may be a class, and is not read."""
        is_bad = False
        for name in (name for name in values if normalized(name) in _VERDICTS):
            verdict = str(values[name]).strip().lower().removesuffix(".0")
            if verdict in ("true", "false") or (verdict in ("0", "1") and normalized(name) != "label"):
                self.use.read(name)
                is_bad |= is_false(verdict)
            elif verdict == "0":
                self.use.warn(f"Rows whose '{name}' is 0 are learned: it may be a class. If they are bad, write false.")
        return is_bad

    def _history(self, values: Values) -> Turns:
        """LLaMA-Factory's earlier exchanges, whose answers are learned too."""
        exchanges = as_json("history", self.use.optional(values, "history") or [], "list of pairs")
        if not isinstance(exchanges, list) or not all(isinstance(each, list) and len(each) == 2 for each in exchanges):
            raise Unusable("'history' is not a list of pairs", 'Write it as [["question", "answer"], ...]')
        return [
            (_turn(role, as_text("history", text)), role == "assistant")
            for exchange in exchanges
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]

    def variables(self, values: Values) -> dict[str, Any]:
        """What the template gets beside the messages."""
        variables = as_json("chat_template_kwargs", self.use.optional(values, "chat_template_kwargs") or {}, "mapping")
        if not isinstance(variables, dict):
            raise Unusable("'chat_template_kwargs' is not a mapping", 'Write it as {"enable_thinking": false}')
        tools, functions = (self.use.optional(values, name) for name in ("tools", "functions"))
        are_bare = not tools or any(normalized(name) in ("conversations", *QUESTIONS) for name in values)
        documents = as_json("documents", self.use.optional(values, "documents"), "list of documents")
        given = {"tools": read_tools(tools or functions, are_bare), "documents": documents}
        return variables | {name: value for name, value in given.items() if value}


def _turn(role: str, text: str) -> Turn:
    return {"role": role, "content": text}


def _words(message: Turn) -> list[str]:
    return [message["role"], *str(message["content"]).split()]


def parsed(half: Any) -> Any:
    """A half of a pair, with its message or messages as such even if a CSV cell holds them as JSON."""
    if not isinstance(half, str) or not _MESSAGES.match(half):
        return half
    try:
        value = as_json("", half, "")
    except Unusable:
        return half
    return value if any(map(is_message, value if isinstance(value, list) else [value])) else half


def _answered(prompt: Turns, name: str, answer: Any) -> Turns:
    """The prompt's messages, of which none is learned, and then the answer's. An answer may repeat its prompt."""
    if isinstance(answer := parsed(answer), list | dict):
        turns = read_messages(name, answer)
    else:
        turns = [(_turn("assistant", as_text(name, answer)), True)]
    if not any(message["role"] == "assistant" for message, _ in turns):
        raise Unusable(f"'{name}' has no message from the assistant, so nothing to learn")
    if turns[0][0]["role"] in ("system", "user") and prompt:
        repeats = [n + 1 for n, (message, _) in enumerate(turns) if _words(message) == _words(prompt[-1][0])]
        if not repeats and prompt[-1][0]["role"] == "user":
            raise Unusable(
                f"'{name}' is a whole chat that lacks the prompt", "Make the two agree, or remove the prompt"
            )
        if repeats:
            prompt, turns = turns[: repeats[-1]], turns[repeats[-1] :]
    return [*((message, False) for message, _ in prompt), *turns]
