"""Applies --special-tokens, --chat-template and --bos to a tokenizer, so that the saved one is served as it trained."""

import json
import logging
import re
from dataclasses import dataclass
from importlib.resources import files

from tokenizers import AddedToken, Tokenizer

from data_tools.common.errors import InputError, Unusable
from data_tools.common.options import ConvertOptions
from data_tools.common.storage import Store
from data_tools.common.text import decode
from data_tools.tokenizing.special_tokens import added_before_text, bos_id
from data_tools.tokenizing.templates import ChatTemplate
from data_tools.tokenizing.tokenizer import FastTokenizer

log = logging.getLogger(__name__)

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_BOS_FIRST = "{{ bos_token }}"


@dataclass(frozen=True)
class Customization:
    special_tokens: tuple[str, ...] = ()
    template: str | None = None
    is_chatml: bool = False
    bos: str = "auto"

    @classmethod
    def of(cls, options: ConvertOptions) -> "Customization":
        tokens, name = tuple(options.special_tokens or ()), options.chat_template
        if name == "chatml":
            template = files(__package__).joinpath("chatml.jinja").read_text().rstrip()
            return cls((*_CHATML_TOKENS, *tokens), template, True, options.bos)
        try:
            return cls(tokens, None if name is None else decode(Store(name).read()), False, options.bos)
        except (OSError, UnicodeDecodeError) as error:
            fix = "Give a Jinja file in UTF-8, or `chatml`."
            raise InputError(f"Cannot read the chat template {name}: {error}. {fix}") from None

    def apply(self, tokenizer: FastTokenizer) -> FastTokenizer:
        """Change the tokenizer in place."""
        if self.special_tokens:
            tokens = [AddedToken(token, special=True, normalized=False) for token in self.special_tokens]
            tokenizer.add_tokens(tokens, special_tokens=True)
        if self.bos != "auto":
            _set_bos(tokenizer, self.bos == "always")
        if self.template is not None:
            tokenizer.chat_template = self.template
            _check_template(tokenizer)
        if self.bos == "never" and tokenizer.chat_template and ChatTemplate(tokenizer).writes_bos:
            log.warning("The chat template writes a BOS itself, so chats have one in spite of --bos never.")
        wants_bos = self.bos == "always" or (self.is_chatml and bos_id(tokenizer) is not None)
        if wants_bos and tokenizer.chat_template and not ChatTemplate(tokenizer).writes_bos:
            given = tokenizer.chat_template
            is_named = isinstance(given, dict)
            tokenizer.chat_template = {n: _BOS_FIRST + t for n, t in given.items()} if is_named else _BOS_FIRST + given
        return tokenizer


def _set_bos(tokenizer: FastTokenizer, is_added: bool) -> None:
    if is_added and tokenizer.bos_token is None:
        raise InputError("--bos always needs a tokenizer that has a BOS token, and this one has none. Leave it out.")
    wanted = [tokenizer.bos_token_id] * is_added
    if added_before_text(tokenizer) == wanted:
        return
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    if hasattr(tokenizer, "add_bos_token"):  # Llama's class and others rebuild their post-processor from it
        tokenizer.add_bos_token = tokenizer.init_kwargs["add_bos_token"] = is_added
    if added_before_text(tokenizer) != wanted:
        name, first = tokenizer.bos_token, [{"SpecialToken": {"id": tokenizer.bos_token, "type_id": 0}}] * is_added
        one, other = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
        description["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [*first, one],
            "pair": [*first, one, *first, other],
            "special_tokens": {name: {"id": name, "ids": wanted, "tokens": [name]}} if is_added else {},
        }
        tokenizer.backend_tokenizer.post_processor = Tokenizer.from_str(json.dumps(description)).post_processor


def _check_template(tokenizer: FastTokenizer) -> None:
    try:
        example = ChatTemplate(tokenizer).example
    except Unusable as error:
        raise InputError(
            f"--chat-template is not usable: {error.cause}. Give a Jinja file that shows `messages`."
        ) from None
    known = tokenizer.get_vocab()
    if unknown := [marker for marker in dict.fromkeys(re.findall(r"<\|[^\s|<>]+\|>", example)) if marker not in known]:
        log.warning(
            f"The chat template writes {' '.join(unknown)}, which the tokenizer spells out in several tokens. "
            "To make each a token of its own, name them after --special-tokens."
        )
