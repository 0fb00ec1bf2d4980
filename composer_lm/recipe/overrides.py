"""The `key=value` overrides of a command line: parsing them, and setting them in a recipe that is not yet checked."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_lm.recipe import limits
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe
from composer_lm.recipe.yaml_files import dotted, walk
from composer_lm.registry import COLLECTIONS
from data_tools.common.errors import did_you_mean
from data_tools.common.secrets import without_secrets

Tree = dict[str, Any]

_COMMAND_LINE = Place("", {"": "command line"})


def parse_overrides(overrides: Sequence[str], tree: Tree) -> list[tuple[str, Any]]:
    """The dotted key and the value of each."""
    if len(overrides) > limits.OVERRIDES:
        raise _COMMAND_LINE.error(f"the overrides are over the limit of {limits.OVERRIDES:,}. Put them in a recipe.")
    budget = limits.Budget()
    parsed = [_parse_override(override, budget) for override in overrides]
    return [(_with_dots(key, tree), value) for key, value in parsed]


def with_settings(tree: Tree, settings: list[tuple[str, Any]], origins: dict[str, str]) -> Tree:
    """A copy of `tree` with these settings. `origins` records that they come from the command line."""
    for key, value in settings:
        section, _, name = key.partition(".")
        if section in COLLECTIONS and name and "." not in name and value is None:
            components = tree[section] if isinstance(tree.get(section), dict) else {}
            tree = tree | {section: _without_component(components, name, key)}
        else:
            tree = _with_value(tree, key.split("."), value, _COMMAND_LINE)
        _note_origins(key, value, origins)
    return tree


def _with_dots(key: str, tree: Tree) -> str:
    """Read `model__n_layers` as `model.n_layers`, as a shell variable's name can have no dot.

    No top-level key has a double underscore, so a key with a dot is left as it is. So is a name that the recipe has.
    """
    section: Any = tree
    names, words = [], key.split("__")
    if "." in key or not all(words) or words[0] not in Recipe.model_fields:
        return key
    if len(words) > limits.DEPTH:
        raise _COMMAND_LINE.error(f"a key is nested beyond the limit of {limits.DEPTH} levels. Shorten it.")
    while words:
        if isinstance(section, list):
            section = {str(index): item for index, item in enumerate(section)}
        known = section if isinstance(section, dict) else {}
        count = next((n for n in range(len(words), 1, -1) if "__".join(words[:n]) in known), 1)
        names.append("__".join(words[:count]))
        section, words = known.get(names[-1]), words[count:]
    return ".".join(names)


def _note_origins(key: str, value: Any, origins: dict[str, str]) -> None:
    place = _COMMAND_LINE
    for name in key.split("."):
        place /= name
        origins.setdefault(place.key, place.origin)  # a section that the override brings into being
    origins |= {part.key: part.origin for part in (place, *place.below(value))}


def _parse_override(override: str, budget: limits.Budget) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (equals and all(key.split("."))):
        raise _COMMAND_LINE.error(f"'{override}' is not an override. Write key=value, as in max_duration=100ba.")
    place = _COMMAND_LINE / dotted(key)
    if key == "extends":
        raise place.error("only a file can extend another. Give that recipe in place of this one.")
    if not text:  # most often a shell variable that is not set
        raise place.error(f"there is no value after the '='. Give one, or write {key}=null.")
    if "None" in text:  # `wandb agent` writes null as None, which YAML would read as a string
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            text = json.dumps(ast.literal_eval(text), ensure_ascii=False)
    try:
        if node := yaml.compose(text, yaml.SafeLoader):
            list(walk(node, place, budget, depth=len(place.key.split("."))))
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError):
        shown = without_secrets({key.rpartition(".")[2]: text}).popitem()[1]
        raise place.error(f"'{shown}' is not a YAML value. Check its brackets, braces and quotes.") from None
    return place.key, parsed["value"]


def _with_value(section: Any, path: list[str], value: Any, place: Place) -> Any:
    """A copy of `section` with `value` at `path`."""
    if not path:
        return value
    name, *rest = path
    if section is None or isinstance(section, dict):
        section = section or {}
        return section | {name: _with_value(section.get(name), rest, value, place / name)}
    if not isinstance(section, list):
        raise (place / name).error(f"{place.key} is a single value, without parts. Set it whole: {place.key}=...")
    if name not in map(str, range(len(section))):
        raise (place / name).error(f"{place.key} is a list of {len(section)}. Number an item from 0, or set it whole.")
    return [_with_value(item, rest, value, place / i) if i == int(name) else item for i, item in enumerate(section)]


def _without_component(components: Tree, name: str, key: str) -> Tree:
    if name not in components:
        fix = did_you_mean(name, map(str, components)) if components else "Leave this override out."
        raise (_COMMAND_LINE / key).error(f"null removes it, but the recipe has none. {fix} To add it: {key}={{}}")
    return {other: options for other, options in components.items() if other != name}
