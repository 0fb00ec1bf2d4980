"""The terminal's side of `chat`."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from composer_lm.workflows.chat import ChatSession
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would act on


def converse(session: ChatSession) -> None:
    """Answer each line of the standard input, until that ends."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` its editing keys and history)
        log.info("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends it.")
    for message in _messages("> " if is_typed else ""):
        if message == "/exit":
            return
        if message == "/clear":
            session.messages.clear()
            continue
        try:
            for piece in session.answer(message):
                print(_CONTROL.sub("", piece), end="", flush=True)
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            if isinstance(error, InputError):
                log.warning(error)
        print(flush=True)


def _messages(prompt: str) -> Iterator[str]:
    """Each message from the standard input. A line that ends in a backslash continues in the next."""
    lines: list[str] = []
    while True:
        try:
            lines.append(input("... " if prompt and lines else prompt).rstrip("\r"))
        except EOFError:
            print(end="\n" if prompt else "")
            return
        if not lines[-1].endswith("\\"):
            message, lines = "\n".join(line.removesuffix("\\") for line in lines).strip(), []
            if message:
                yield message
