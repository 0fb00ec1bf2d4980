"""Reading the file of a sweep or a ladder, which names a recipe."""

from pathlib import Path
from typing import Any

from composer_lm.recipe.loading import find_recipe
from composer_lm.recipe.places import Place
from composer_lm.recipe.section import Section
from composer_lm.recipe.yaml_files import read_yaml


def read_study(path: Path, kind: type[Section], options: dict[str, Any]) -> tuple[Any, Place, Path]:
    """Its checked keys, its place and its recipe. `options` replace the file's keys, unless they are None."""
    tree, lines = read_yaml(path)
    place = Place("", {"": str(path)} | lines)
    given = {key: value for key, value in options.items() if value is not None}
    with place.blamed_for(ValueError):
        file: Any = kind.model_validate({"name": path.stem} | tree | given)
    recipe = find_recipe(Path(file.recipe).expanduser(), path.parent)
    if not recipe.is_file():
        raise (place / "recipe").error(f"there is no {recipe}. Write its path relative to this file.")
    return file, place, recipe
