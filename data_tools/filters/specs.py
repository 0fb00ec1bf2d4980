"""Turns the values of --filter into filters: a built-in one with its thresholds, or a function in a user's file."""

import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.work import key_of
from data_tools.filters.quality import FILTERS, Dropped, switched_off


@dataclass(frozen=True)
class Filter:
    name: str  # in reports
    setting: str  # in the manifest
    apply: Callable[[str], str]


class FilterFailed(InputError):
    """A user's filter has raised an exception, or has given what no filter may."""


def parse_filter(spec: str) -> Filter:
    path, _, function = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    if path.endswith(".py"):
        own = _UserFilter.read(path, function or "keep")
        name = Path(path).name + f":{function}" * bool(function)
        return Filter(name, name, own)
    name, _, given = spec.partition(":")
    if (name := name.strip().lower()) not in FILTERS:
        raise InputError(f"--filter {name} is unknown. {did_you_mean(name, FILTERS)} Or give a Python file.")
    known = {each.name: each.default for each in fields(FILTERS[name])}
    thresholds = dict(_threshold(name, each, known) for each in given.split(",") if each.strip())
    changed = [f"{key}={_written(thresholds[key])}" for key in known if thresholds.get(key, known[key]) != known[key]]
    return Filter(name, f"{name}:{','.join(changed)}".rstrip(":"), FILTERS[name](**thresholds))


def _threshold(name: str, given: str, known: dict[str, Any]) -> tuple[str, Any]:
    key, _, value = map(str.strip, given.partition("="))
    if (key := key.lower().replace("-", "_")) not in known:
        raise InputError(f"--filter {name} has no threshold '{key}'. {did_you_mean(key, known)}")
    if isinstance(known[key], tuple) and value:
        return key, tuple(value.split("+"))
    try:
        if (number := switched_off(key) if value.lower() == "off" else float(value)) >= 0:
            if number > 1 > known[key] > 0 and value.lower() != "off" and key != "max_line_breaks":
                raise InputError(f"--filter {name}: {key} is a share, and {value} is over 1. Write 30% as 0.3.")
            return key, number
    except ValueError:
        pass
    raise InputError(
        f"--filter {name}: '{given}' is no threshold. Write one like {key}={_written(known[key])}, or off."
    )


def _written(value: Any) -> str:
    return "+".join(value) if isinstance(value, tuple) else f"{value:.12g}".replace("inf", "off")


@dataclass(frozen=True)
class _UserFilter:
    """A function in a user's file. It holds the source, so workers need no copy, and an edit changes the cache key."""

    path: str = field(repr=False)
    folder: str = field(repr=False)
    source: bytes
    function: str

    @classmethod
    def read(cls, path: str, function: str) -> "_UserFilter":
        try:
            file = Path(path).expanduser()
            own = cls(path, str(file.absolute().parent), file.read_bytes(), function)
        except OSError as error:
            raise InputError(f"Cannot read the filter {path}: {error.strerror}. Check its path.") from None
        _function_of(own)
        return own

    def __call__(self, text: str) -> str:
        function = _function_of(self)
        try:
            answer = function(text)
            is_kept = bool(answer.encode() if isinstance(answer, str) else answer)
        except (Exception, SystemExit) as error:
            raise self.failure(error) from None
        if isinstance(answer, tuple | bytes | Awaitable | Iterator):  # such as (False, "why"), which is true
            raise FilterFailed(f"{self.path} has returned a {type(answer).__name__}. Return True, False or a new text.")
        if not is_kept:
            raise Dropped("refused")
        return answer if isinstance(answer, str) else text

    def failure(self, error: BaseException) -> FilterFailed:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
        where = f", line {lines[-1]}," if lines else ""
        return FilterFailed(f"The filter {self.path}{where} has raised {type(error).__name__}: {error}. Correct it.")


@cache
def _function_of(own: _UserFilter) -> Callable[[str], Any]:
    module = ModuleType(f"filter_{key_of(own.source)}")
    module.__file__, sys.modules[module.__name__] = own.path, module
    if own.folder not in sys.path:  # for the modules beside it
        sys.path.append(own.folder)
    try:
        exec(compile(own.source, own.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise own.failure(error) from None
    if not callable(function := getattr(module, own.function, None)):
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        fix = f"or name another, as in {own.path}:{names[-1] if names else 'NAME'}"
        raise InputError(f"{own.path} has no function `{own.function}`. Write `def {own.function}(text)`, {fix}.")
    return function
