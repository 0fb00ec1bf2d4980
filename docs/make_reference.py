"""Write reference.md from the recipe's schema and the registry: python -m docs.make_reference"""

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from composer_lm import registry
from composer_lm.recipe import benchmarks, durations, loaders, phases, schema
from composer_lm.recipe.section import Section, Which

FILE = Path(__file__).with_name("reference.md")
_INTRODUCTION = """# Recipe reference

Every key and every component of a [recipe](recipes.md). `python -m docs.make_reference` writes this page from
the code, so change the docstrings, not the page. A duration is written as in `1000ba`, `2ep`, `300Mtok` or `0.1dur`.
"""
_ALIASES = [
    (durations.Steps, "duration"),
    (durations.Period, "duration"),
    (phases.StepRanges, "list of `[first, last]`"),
    (durations.Duration, "duration"),
    (durations.Interval, "duration or wall time"),
    (durations.WallTime, "wall time"),
    (Which, "`best`, `last` or a step"),
]
_NAMES = {"str": "text", "int": "integer", "float": "number", "bool": "boolean", "ByteSize": "size", "Path": "path"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_FILLED_IN = ("run_name", "run_dir", "save_folder")  # required by the schema, but the loader gives them defaults
_FROM_THE_DATA = ("vocab_size", "max_seq_len", "labels")
_COLUMNS = ("Key", "Type", "Default", "Meaning")


def reference() -> str:
    parts = [_INTRODUCTION, *_keys(), *(part for item in registry.SECTIONS.items() for part in _components(*item))]
    return "\n".join(parts)


def _keys() -> Iterator[str]:
    sections, texts = [schema.Recipe, schema.Grouping], _attribute_docstrings()
    for section in sections:  # it grows as sections are met
        hints, rows = get_type_hints(section, include_extras=True), []
        for name, field in section.model_fields.items():
            sections += [inner for inner in _sections_in(hints[name]) if inner not in sections]
            text = next(texts[base.__name__, name] for base in section.__mro__ if (base.__name__, name) in texts)
            default = "" if name in _FILLED_IN else "required" if field.is_required() else _value(field.default)
            rows.append((f"`{name}`", _type(hints[name]), default, text))
        yield "## Keys\n" if section is schema.Recipe else f"### {section.__name__}\n"
        yield from [f"{section.__doc__}\n"] if section.__doc__ else []
        yield _table(_COLUMNS, rows)


def _attribute_docstrings() -> dict[tuple[str, str], str]:
    nodes = [
        node for module in (schema, loaders, phases, benchmarks) for node in ast.parse(inspect.getsource(module)).body
    ]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    return {
        (section.name, line.target.id): following.value.value
        for section in classes
        for line, following in pairwise(section.body)
        if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _sections_in(hint: Any) -> list[type]:
    if inspect.isclass(hint) and issubclass(hint, Section):
        return [hint]
    return [section for part in get_args(hint) for section in _sections_in(part)]


def _components(key: str, entries: registry.Registry) -> Iterator[str]:
    yield f"## `{key}`\n"
    borrowed = []
    for name in sorted(name for name, target in entries.items() if isinstance(target, str)):
        target = entries.load(name)
        options = _options(target, entries)
        if target.__module__.startswith("composer_lm."):
            yield f"### `{name}`\n"
            yield from _our_own(target, options, _FROM_THE_DATA if key == "model" else ())
        else:
            listed = (f"`{o.name}`" + ("" if o.default is o.empty else f" = {_value(o.default)}") for o in options)
            borrowed.append((f"`{name}`", f"`{target.__name__}`", ", ".join(listed)))
    if borrowed:
        yield f"### Composer's own {entries.kind}s\n"
        yield "Composer documents each under its class. An option with no default is required.\n"
        yield _table(("Name", "Class", "Options"), borrowed)
    if entries.unsuited:
        yield f"### Refused {entries.kind}s\n"
        yield _table(("Name", "Why"), ((f"`{name}`", reason) for name, reason in entries.unsuited.items()))


def _options(target: Callable[..., Any], entries: registry.Registry) -> list[inspect.Parameter]:
    parameters = inspect.signature(target).parameters.values()
    return [p for p in parameters if p.name not in entries.reserved and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _our_own(target: Callable[..., Any], options: list[inspect.Parameter], offered: Iterable[str]) -> Iterator[str]:
    summary, _, arguments = inspect.cleandoc(target.__doc__ or "").partition("\nArgs:\n")
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n {5,}.*)*)", arguments, re.MULTILINE))
    yield f"{summary.strip()}\n"
    rows = []
    for option in options:
        default = "required" if option.default is option.empty else _value(option.default)
        if type(option.default) is int and _type(option.annotation) == "duration":
            default = f"`{option.default}ba`"
        default = "the data's" if option.name in offered else default
        rows.append((f"`{option.name}`", _type(option.annotation), default, meanings.get(option.name, "")))
    if rows:
        width = 4 if meanings else 3
        yield _table(_COLUMNS[:width], (row[:width] for row in rows))


def _type(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if alias := next((words for known, words in _ALIASES if hint == known), None):
        return alias
    if origin is Annotated:
        limits = [limit for extra in parts[1:] for limit in getattr(extra, "metadata", [extra])]
        bounds = [f"{sign} {getattr(x, key)}" for x in limits for key, sign in _BOUNDS.items() if hasattr(x, key)]
        return f"{_type(parts[0])} {', '.join(bounds)}".strip()
    if origin in (Union, UnionType):
        return " or ".join(_type(part) for part in parts if part is not NoneType)
    if origin is Literal:
        return ", ".join(map(_value, parts))
    if origin is tuple and ... not in parts:
        return f"list of {len(parts)}: {'; '.join(dict.fromkeys(map(_type, parts)))}"
    if origin is dict:
        return "mapping" if parts[1] is Any else f"mapping to {_type(parts[1])}"
    if origin:
        return f"list of {_type(parts[0])}"
    if _sections_in(hint):
        return f"[{hint.__name__}](#{hint.__name__.lower()})"
    name = getattr(hint, "__name__", str(hint))
    return _NAMES.get(name, name)


def _value(value: Any) -> str:
    if isinstance(value, Section):
        return "`{}`"
    if isinstance(value, Enum):
        return _value(value.value)
    if repr(value) == "<factory>":
        return ""
    return f"`{value if isinstance(value, str) and value else json.dumps(value, default=_unwritable)}`"


def _unwritable(value: Any) -> str:
    """Without the address that a default `repr` holds, which would differ each time."""
    return re.sub(" at 0x[0-9a-f]+", "", str(value))


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in (columns, *rows)]
    head, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return f"{head}{'|---' * len(lines[0])}|\n{''.join(body)}"


if __name__ == "__main__":
    FILE.write_text(reference(), encoding="utf-8")
