"""Errors that are reported in one message, with no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class Failure(Exception):
    """An error whose message gives both the cause and the fix, so that no traceback is needed."""

    exit_status = 1
    prefix = "error"


class InputError(Failure):
    """The user's input is wrong."""

    exit_status = 2


class Unusable(InputError):
    """One record of the input cannot be used. The caller that knows its file and line adds them to the message."""

    def __init__(self, cause: str, fix: str = "Fix or remove it") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause[:1].upper()}{self.cause[1:]}. {self.fix}."


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """One sentence that offers the nearest choice, or lists them all if none is near."""
    choices = sorted(choices)
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    if nearest:
        return f"Did you mean '{spellings[nearest[0]]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from: remove it."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package '{module}' ({error}). "
            f"Install it from the composer-lm folder with: pip install '.[{extra}]'"
        ) from None
