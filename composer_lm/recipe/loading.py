"""A recipe file, those that it extends and `key=value` overrides, merged into one checked `Recipe`."""

import ast
import importlib.util
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from composer_lm.recipe import limits
from composer_lm.recipe.components import describe_crash
from composer_lm.recipe.foundry.translation import from_foundry
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe
from composer_lm.recipe.yaml_files import dotted, read_yaml, walk
from composer_lm.registry import COLLECTIONS, NAMED
from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.secrets import without_secrets

Tree = dict[str, Any]
_COMMAND_LINE = Place("", {"": "command line"})
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the shipped recipes inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe: a file, or a shipped one's name. Each override is `dotted.key=YAML`."""
    path = find_recipe(path)
    origins = {"": str(path)}
    tree = _merged(path, overrides, origins)
    root = _root_of(tree, origins)  # forgets the lines of sections that were replaced
    tree = from_foundry(_resolve(tree, root), tree, root)
    root = _root_of(tree, root.origins)  # learns the keys that interpolation brought in
    recipe = _validate(tree, root)
    limits.check_model_sizes(recipe.model, root / "model")
    for index, code_path in enumerate(recipe.code_paths):
        with (root / "code_paths" / index).blamed_for(InputError):
            import_code(code_path)
    for component in recipe.all_components():
        component.check_keys()
    _ = recipe.grouping
    return recipe


def merged_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Tree:
    """The recipe as one file that can lie anywhere. It is not checked, and its interpolations are kept."""
    tree = _merged(find_recipe(path), overrides, {"": str(path)})
    if isinstance(tree.get("code_paths"), list):
        tree["code_paths"] = [p if str(p)[:1] in "$~" else str(Path(str(p)).absolute()) for p in tree["code_paths"]]
    return tree


def resolved_section(path: str | Path, key: str) -> tuple[Any, Place]:
    """One key's value and its place, from a file that need not be a whole recipe."""
    origins = {"": str(path)}
    tree = _merged(Path(path).expanduser(), (), origins)
    root = _root_of(tree, origins)
    return _resolve(tree, root).get(key), root / key


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Values by dotted key, as `key=value`. They may hold paths, and NumPy's numbers."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return [f"{key}={json.dumps(value, ensure_ascii=False, default=plain)}" for key, value in settings.items()]


def import_code(path: str) -> None:
    """Run a user's Python file, so that it can register its components."""
    file = Path(path).expanduser()
    spec = importlib.util.spec_from_file_location(f"composer_lm_code_{file.stem}", file)
    if not (file.is_file() and spec and spec.loader):
        raise InputError(f"{path} is not a Python file. {_correct_the_path(file, '*.py')}")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(describe_crash(error, spec.name)) from error


def _correct_the_path(missing: Path, pattern: str) -> str:
    neighbours = [file.name for file in missing.parent.glob(pattern)]
    return did_you_mean(missing.name, neighbours) if neighbours else "Correct the path."


def _merged(path: Path, overrides: Sequence[str], origins: dict[str, str]) -> Tree:
    defaults = {"run_name": path.stem, "run_dir": "runs/${run_name}", "save_folder": "${run_dir}/checkpoints"}
    return _with_overrides(defaults | _read_with_parents(path, origins, ()), overrides, origins)


def _read_with_parents(path: Path, origins: dict[str, str], children: tuple[Path, ...]) -> Tree:
    tree, lines = read_yaml(path)
    parent = {}
    if (extends := tree.pop("extends", None)) is not None:
        place, chain = Place("extends", lines), (*children, path.resolve())
        if not isinstance(extends, str):
            raise place.error("a recipe extends one file. Write its path, as in `extends: gpt.yaml`.")
        with place.blamed_for(InputError):
            base = find_recipe(extends, path.parent)
        if not base.is_file():
            raise place.error(f"there is no {base}. {_correct_the_path(base, '*.y*ml')}")
        if base.resolve() in chain:
            raise place.error(f"{base} extends itself, directly or through another recipe. Remove one `extends`.")
        if len(chain) > limits.EXTENDS:
            raise place.error(f"this chain of recipes is over the limit of {limits.EXTENDS}. Merge some of them.")
        parent = _read_with_parents(base, origins, chain)
    origins |= lines
    if isinstance(tree.get("code_paths"), list):
        tree["code_paths"] = [p if str(p)[:1] in "$~" else str(path.parent / str(p)) for p in tree["code_paths"]]
    merged = _extend(parent, tree)
    if parent:
        limits.Budget().spend_on(merged, Place("", origins))
        _refuse_unused_variables(parent, merged, origins)
    return merged


def _extend(parent: Tree, child: Tree) -> Tree:
    merged = parent | _merge(_without_renamed(parent, child), child)
    for section in (s for s in COLLECTIONS if isinstance(child.get(s), dict)):
        # `name:` with nothing after it takes away an inherited component, and otherwise adds one with its defaults.
        inherited = _section(parent, section)
        merged[section] = {
            name: {} if options is None else options
            for name, options in merged[section].items()
            if options is not None or name not in inherited
        }
    return merged


def _merge(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict) and update):
        return update
    return base | {key: _merge(base.get(key), value) for key, value in update.items()}


def _without_renamed(tree: Tree, update: Tree) -> Tree:
    """One optimizer's options mean nothing to another, so a section that gets a new name starts empty."""
    emptied: Tree = {}
    for section in NAMED:
        old, new = _section(tree, section).get("name"), _section(update, section).get("name")
        if old and new and old != new:
            emptied[section] = {}
    return tree | emptied


def _section(tree: Tree, key: str) -> Tree:
    return tree[key] if isinstance(tree.get(key), dict) else {}


def _with_overrides(tree: Tree, overrides: Sequence[str], origins: dict[str, str]) -> Tree:
    if len(overrides) > limits.OVERRIDES:
        raise _COMMAND_LINE.error(f"the overrides are over the limit of {limits.OVERRIDES:,}. Put them in a recipe.")
    budget = limits.Budget()
    parsed = (_parse_override(override, budget) for override in overrides)
    settings = _with_dots(list(parsed), tree)
    # Renamed sections are emptied first, so that options typed before the new name are kept.
    names = {key.removesuffix(".name"): {"name": value} for key, value in settings if key.endswith(".name")}
    changed = _without_renamed(tree, names)
    for key, value in settings:
        section, _, name = key.partition(".")
        if section in COLLECTIONS and name and "." not in name and value is None:
            changed = changed | {section: _without_component(_section(changed, section), name, key)}
        else:
            changed = _with_value(changed, key.split("."), value, _COMMAND_LINE)
        _note_origins(key, value, origins)
    limits.Budget().spend_on(changed, Place("", origins))
    _refuse_unused_variables(tree, changed, origins)
    return changed


def _with_dots(settings: list[tuple[str, Any]], tree: Tree) -> list[tuple[str, Any]]:
    """Read `model__n_layers` as `model.n_layers`, as a shell variable's name can have no dot.

    No top-level key has a double underscore, so a key with a dot is left as it is. So is a name that the recipe has.
    """

    def undone(key: str) -> str:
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

    return [(undone(key), value) for key, value in settings]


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
    if "None" in text:  # as `wandb agent` prints null, and as YAML would read a word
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


def _refuse_unused_variables(before: Tree, after: Tree, origins: dict[str, str]) -> None:
    """A new variable that nothing reads is a misspelt old one, and would change nothing."""
    variables = Place("variables", origins)
    declared = {place.key for place in variables.below(_section(before, "variables"))}
    read = {f"variables.{name.strip('.')}" for name in re.findall(r"(?:variables|\$\{)\.([\w.-]+)", str(after))}
    known = declared.union(*map(_with_sections, read))
    for place in variables.below(_section(after, "variables")):
        if place.key not in known and read.isdisjoint(_with_sections(place.key)):
            guess = did_you_mean(place.key.partition(".")[2], (name.partition(".")[2] for name in declared))
            raise place.error(f"nothing uses this variable. {guess}")


def _with_sections(key: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    return list(accumulate(key.split(".", limits.DEPTH), "{}.{}".format))


def _root_of(tree: Tree, origins: Mapping[str, str]) -> Place:
    """The top of `tree`, with an origin for each of its keys and for no other."""
    root = Place("", origins)
    return Place("", {place.key: place.origin for place in (root, *root.below(tree))})


def _resolve(tree: Tree, root: Place) -> Any:
    try:
        config = OmegaConf.create(tree)
        with limits.counting_interpolations():
            limits.Budget().spend_on(config, root)
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except RecursionError:
        raise root.error("its interpolations refer to each other too deeply. Shorten that chain.") from None
    except OmegaConfBaseException as error:
        place, cause = root / dotted(error.full_key), str(error).splitlines()[0].rstrip(".")
        if isinstance(error, MissingMandatoryValue):
            raise place.error(f"'???' stands for a value that you must give. Add {place.key}=VALUE.") from None
        if unknown := re.match("Interpolation key '(.*?)' not found", cause):
            section, _, name = dotted(unknown[1]).rpartition(".")
            known = [key.key.rpartition(".") for key in root.below(tree)]
            names = [last for above, _, last in known if above == section]
            fix = did_you_mean(name, names) if names else "Correct the reference."
            raise place.error(f"${{{unknown[1]}}} refers to no key. {fix}") from None
        if too_large := re.search("the recipe expands beyond.*", cause):
            raise place.error(f"{too_large[0]}.") from None
        if unset := re.search("Environment variable '(.*?)' not found", cause):
            raise place.error(f"the environment variable {unset[1]} is not set. Export it.") from None
        raise place.error(f"{cause}. Set that value, or correct the reference.") from None


def _validate(tree: Tree, root: Place) -> Recipe:
    for key in (key for key in tree if key not in Recipe.model_fields):  # the schema does not know of `extends`
        raise (root / key).error(f"unknown key. {did_you_mean(key, [*Recipe.model_fields, 'extends'])}")
    with root.blamed_for(ValueError):
        recipe = Recipe.model_validate(tree)
    validated = recipe.model_dump()
    if isinstance(tree.get("eval_loader"), dict):  # it has become a list of one
        validated["eval_loader"] = validated["eval_loader"][0]
    root.refuse_booleans_as_numbers(tree, validated)
    recipe._place = root
    return recipe


def find_recipe(name: str | Path, beside: Path = Path()) -> Path:
    """A file, or if there is none of that name and it has no folder and no suffix, a shipped recipe."""
    path = beside / name
    if path.is_file() or Path(name).suffix in (".yaml", ".yml") or Path(name).name != str(name):
        return path
    shipped = {file.stem: file for file in FOLDER.glob("*.yaml")}
    if str(name) not in shipped:
        raise InputError(f"'{name}' is neither a file nor a shipped recipe. {did_you_mean(name, shipped)}")
    return shipped[str(name)]
