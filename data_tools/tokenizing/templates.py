"""A tokenizer's chat template: rendering it, and probing its behaviour with a few made-up chats."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, TypeVar

from data_tools.common.errors import InputError, Unusable
from data_tools.inputs.messages import Turn
from data_tools.tokenizing.special_tokens import SpecialTokens
from data_tools.tokenizing.tokenizer import FastTokenizer

T = TypeVar("T")

_ASKED, _ANSWERED, _ASKED_AGAIN, _ARGUMENT = "Qwhich", "Athis", "Qagain", "Avalue"  # words that no template holds
_EXCHANGE = [{"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": _ARGUMENT}}}
_GENERATION_BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class ChatTemplate:
    def __init__(self, tokenizer: FastTokenizer) -> None:
        if not (given := tokenizer.chat_template):
            raise InputError(
                "The input holds chats, but the tokenizer has no chat template. Choose an instruction-tuned model's "
                "tokenizer, or add one with --chat-template chatml or --chat-template FILE."
            )
        self.tokenizer, self.specials = tokenizer, SpecialTokens(tokenizer)
        self.source = "\n".join(given.values()) if isinstance(given, dict) else given
        self.words = set(re.findall(r"\w+", self.source))  # among them, every field that it can read
        self.marks_responses = bool(_GENERATION_BLOCK.search(self.source))
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"} - {"tools", "documents"}

    def render(self, messages: Sequence[Turn], variables: dict[str, Any], awaits_response: bool = False) -> str:
        if taken := self._reserved.intersection(variables):
            raise Unusable(f"'chat_template_kwargs' holds '{taken.pop()}', which is no variable of a template")
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=awaits_response, **variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:200].rstrip(".")
            raise Unusable(f"the tokenizer's template refuses the chat: {cause}") from None

    def prompt(self, messages: Sequence[Turn], variables: dict[str, Any] | None = None) -> str:
        """The text that a model continues with its answer to these messages."""
        return self.try_forms(messages, lambda form: self.render(form, variables or {}, awaits_response=True))

    def try_forms(self, messages: Sequence[Turn], use: Callable[[list[Turn]], T]) -> T:
        """The result of `use` on the first of the `forms` that is not `Unusable`. If all are, the first's error."""
        failures = []
        for form in self.forms(messages):
            try:
                return use(form)
            except Unusable as failure:
                failures.append(failure)
        raise failures[0]

    def marked_responses(self, messages: Sequence[Turn], variables: dict[str, Any]) -> list[tuple[int, int]]:
        """The stretches that the template's own `{% generation %}` blocks write."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.tokenizer.get_chat_template(tools=variables.get("tools"))
        arguments = self.tokenizer.special_tokens_map | variables | {"chat_template": template}
        return render_jinja_template([list(messages)], return_assistant_tokens_mask=True, **arguments)[1][0]

    def forms(self, messages: Sequence[Turn]) -> Iterator[list[Turn]]:
        """The ways to pass these messages, the usual one first. Templates differ in the types that they take."""
        usual = [message | {"content": self._content(message["content"])} for message in messages]
        yield usual
        if any("tool_calls" in message for message in messages):
            for has_nulls, has_strings in ((True, False), (False, True), (True, True)):
                yield [_calling(message, has_nulls, has_strings) for message in usual]

    def parses(self, token: str) -> bool:
        """Whether the template splits a message at this token, which a message then holds as markup."""
        return bool(re.search(rf"""split\(\s*['"]{re.escape(token)}['"]""", self.source))

    @cached_property
    def example(self) -> str:
        """A question and its answer. Raises `Unusable` unless both are shown."""
        text = self.render(next(self.forms(_EXCHANGE)), {})
        if _ASKED not in text or _ANSWERED not in text:
            raise Unusable("the template leaves out the question or the answer of a plain chat")
        return text

    @property
    def writes_bos(self) -> bool:
        bos = self.tokenizer.bos_token
        return bos is not None and self._shown(_EXCHANGE).startswith(bos)

    @cached_property
    def turn_endings(self) -> list[str]:
        """The tokens with which an assistant's turn ends. The last turn and a tool call may each have their own."""
        last = self._shown(_EXCHANGE).partition(_ANSWERED)[2]
        asked_again = [*_EXCHANGE, {"role": "user", "content": _ASKED_AGAIN}]
        earlier = self._shown(asked_again).partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0]
        if self.tokenizer.eos_token in commonprefix([last, earlier]):
            endings = [self.tokenizer.eos_token]
        else:  # where a turn has no ending, as in GLM, the next role's token is what stops the model
            endings = [tokens[0] for text in (last, earlier) if (tokens := self._tokens_in(text))]
        return list(dict.fromkeys([*endings, *self._call_endings(endings, has_own_ending=bool(last.strip()))]))

    def _call_endings(self, endings: list[str], has_own_ending: bool) -> list[str]:
        calling: list[Turn] = [_EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        result = {"role": "tool", "content": _ASKED_AGAIN, "name": "look", "tool_call_id": _CALL["id"]}
        last = self._shown(calling, _ARGUMENT).partition(_ARGUMENT)[2]
        if not last or not endings or any(ending in last for ending in endings):
            return []
        if has_own_ending:
            return self.specials.pattern.findall(last)[-1:]
        answered = self._shown([*calling, result], _ARGUMENT).partition(_ARGUMENT)[2].partition(_ASKED_AGAIN)[0]
        return self._tokens_in(answered.removeprefix(last))[:1]

    def _tokens_in(self, text: str) -> list[str]:
        """The special tokens in a text or, if it has none, the other added tokens."""
        added = [token for token in self.tokenizer.get_added_vocab() if token in text and token.strip()]
        return self.specials.pattern.findall(text) or sorted(added, key=text.index)

    def _shown(self, messages: list[Turn], word: str = "") -> str:
        """The text of a made-up chat, in a form that shows this word. Empty if there is none."""
        for form in self.forms(messages):
            with suppress(Unusable):
                if word in (text := self.render(form, {})):
                    return text
        return ""

    def _content(self, content: Any) -> Any:
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
        if is_parts and not self._takes(list):
            return "".join(part["text"] for part in content)
        if isinstance(content, str) and not self._takes(str) and self._takes(list):
            return [{"type": "text", "text": content}]
        return content

    def _takes(self, kind: type) -> bool:
        return kind in self._content_kinds

    @cached_property
    def _content_kinds(self) -> set[type]:
        """Whether it takes content as `str`, a `list` of parts, or both. Most fail on a list, or print its `repr`."""
        kinds: set[type] = set()
        for kind, wrap in ((str, str), (list, lambda text: [{"type": "text", "text": text}])):
            with suppress(Unusable):
                text = self.render([message | {"content": wrap(message["content"])} for message in _EXCHANGE], {})
                is_repr = re.search(rf"""['"]({_ASKED}|{_ANSWERED})['"]}}""", text)
                if _ASKED in text and _ANSWERED in text and not is_repr:
                    kinds.add(kind)
        return kinds


def stop_ids(tokenizer: FastTokenizer) -> list[int]:
    """The EOS, and the tokens with which the chat template ends an assistant's turn."""
    endings = ChatTemplate(tokenizer).turn_endings if tokenizer.chat_template else []
    return list(dict.fromkeys([tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(endings)]))


def _calling(message: Turn, has_nulls: bool, has_strings: bool) -> Turn:
    """A message with tool calls as OpenAI writes it: with null for no text, and the arguments as JSON in a string."""
    if "tool_calls" not in message:
        return message

    def written(function: Turn) -> Turn:
        arguments = function.get("arguments", {})
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False) if has_strings else arguments}

    calls = [call | {"function": written(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls, "content": message["content"] or (None if has_nulls else "")}
