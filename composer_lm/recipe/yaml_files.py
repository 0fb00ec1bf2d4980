"""Reading a YAML file as people type it, with the line of every key."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from composer_lm.recipe.limits import DEPTH, FILE_BYTES, Budget
from composer_lm.recipe.places import Place
from data_tools.common.errors import InputError
from data_tools.common.text import decode


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's mapping, with interpolations unresolved, and `file:line` for each dotted key."""
    text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} holds no `key: value` lines. Give a YAML file such as recipes/gpt.yaml.")
        lines = {key: f"{path}:{line}" for key, line in walk(root, Place("", {"": str(path)}), Budget())}
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, path, text) from None
    except GrammarParseError as error:
        place = Place(dotted(error.full_key), lines)
        raise place.error("this interpolation is malformed. Write it as in ${variables.name}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested beyond the limit of {DEPTH} levels. Check its brackets.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}. Correct it.") from None
    return tree, lines


def walk(node: yaml.Node, place: Place, budget: Budget, depth: int = 0) -> Iterator[tuple[str, int]]:
    """Each dotted key below a node, with its line. Aliases are followed, until the budget is spent."""
    budget.spend(place, node.value if isinstance(node, yaml.ScalarNode) else "", depth)
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, key, value in children:
        if isinstance(name, list):
            raise place.error(f"the key in line {key.start_mark.line + 1} is a list or a mapping. Write a name.")
        yield (place / name).key, key.start_mark.line + 1
        yield from walk(value, place / name, budget, depth + 1)


def dotted(key: object) -> str:
    """OmegaConf's `a[0].b` as `a.0.b`."""
    return re.sub(r"\[(\d+)\]", r".\1", str(key or ""))


def _syntax_error(error: yaml.MarkedYAMLError, path: Path, text: str) -> InputError:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    if "duplicate key" in str(error.problem):
        fix = "Keep one of the two."
    elif "\t" in line:
        fix = "Replace the tabs with spaces."
    elif re.search(r"[{\[].*\$\{", line):
        fix = 'Inside {...} or [...], quote an interpolation: "${...}".'
    elif error.context_mark and error.context_mark.line < number:
        fix = f"Check the indentation, colons, brackets and quotes from line {error.context_mark.line + 1} to here."
    else:
        fix = "Check the indentation, colons, brackets and quotes of that line and the one above."
    return InputError(f"{path}:{number + 1}: this is not valid YAML: {error.problem}. {fix}")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES + 1)
        if len(data) > FILE_BYTES:
            raise InputError(f"{path} is over the limit of {FILE_BYTES:,} bytes for a recipe. Check the path.")
        return decode(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
