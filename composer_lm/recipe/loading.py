"""A recipe file, those that it extends and `key=value` overrides, merged into one checked `Recipe`."""

import importlib.util
import json
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from composer_lm.recipe import limits
from composer_lm.recipe.components import describe_crash
from composer_lm.recipe.foundry.translation import from_foundry
from composer_lm.recipe.overrides import Tree, parse_overrides, with_settings
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe
from composer_lm.recipe.yaml_files import dotted, read_yaml
from composer_lm.registry import COLLECTIONS, NAMED
from data_tools.common.errors import InputError, did_you_mean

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
    settings = parse_overrides(overrides, tree)
    # Renamed sections are emptied first, so that options typed before the new name are kept.
    names = {key.removesuffix(".name"): {"name": value} for key, value in settings if key.endswith(".name")}
    changed = with_settings(_without_renamed(tree, names), settings, origins)
    limits.Budget().spend_on(changed, Place("", origins))
    _refuse_unused_variables(tree, changed, origins)
    return changed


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
