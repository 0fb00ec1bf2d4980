"""`chat`: a conversation of many turns."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from composer_lm.workflows.generate import load_writer, stream
from data_tools.common.errors import InputError
from data_tools.inputs.messages import Turn
from data_tools.tokenizing.templates import ChatTemplate

log = logging.getLogger(__name__)


class ChatSession:
    """`sampling` holds the arguments of `sample`. `messages` is the history, without the system prompt."""

    def __init__(
        self,
        model: str,
        system: str | None = None,
        loading: dict[str, Any] | None = None,
        stop: Sequence[str] = (),
        **sampling: Any,
    ) -> None:
        self.trained, self.stop, self.sampling = load_writer(model, **loading or {}), stop, sampling
        if not self.trained.tokenizer.chat_template:
            raise InputError(
                f"{model} has no chat template, so it cannot hold a conversation. Use `generate`, or teach it to chat "
                "with recipes/base-to-chat.yaml."
            )
        self.template = ChatTemplate(self.trained.tokenizer)
        self.system: list[Turn] = [{"role": "system", "content": system}] if system else []
        self.messages: list[Turn] = []
        trial = [*self.system, {"role": "user", "content": "Hello"}]
        if system and system.strip() not in self.template.prompt(trial):
            raise InputError("The model's chat template has no place for a system prompt. Leave --system out.")
        stream(self.trained, self._ids(trial), stop, **sampling)  # which checks the settings, and reads nothing yet

    def answer(self, text: str) -> Iterator[str]:
        """The answer in pieces. As much of it as is taken joins the history."""
        turns = [*self.messages, {"role": "user", "content": text}]
        context = self.trained.network.max_seq_len
        room, count = context - min(self.sampling["max_new_tokens"], context // 4), len(turns)
        while len(ids := self._ids([*self.system, *turns])) > room and len(turns) > 1:
            turns = turns[2:]
        if len(ids) > context:
            raise InputError(
                f"That is {len(ids):,} tokens with the template, and the model takes {context:,}. Say less."
            )
        if len(turns) < count:
            log.warning(f"The model takes {context:,} tokens, so it no longer sees the earliest messages.")
        self.messages = [*turns, reply := {"role": "assistant", "content": ""}]
        for piece in stream(self.trained, ids, self.stop, **self.sampling):
            reply["content"] += piece
            yield piece

    def _ids(self, messages: list[Turn]) -> list[int]:
        from composer_lm.models.generation import encode_prompt

        return encode_prompt(self.trained.tokenizer, self.template.prompt(messages), adds_bos=False)
