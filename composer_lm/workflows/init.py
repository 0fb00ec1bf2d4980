"""`init`: copy the shipped recipes out, to edit."""

import logging
import os
from pathlib import Path

from composer_lm.recipe.loading import FOLDER
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


def init(folder: str = "recipes") -> list[str]:
    """Returns the names of the files written. None that is there already is touched."""
    shipped, destination = Store(str(FOLDER)), Store(folder)
    destination.check_writable()
    names, present = sorted(name for name in shipped.files() if name.endswith(".yaml")), destination.files()
    if kept := [name for name in names if name in present and (destination / name).read() != (shipped / name).read()]:
        log.warning(f"Left as they are, since they differ from the shipped ones: {', '.join(kept)}")
    # A link whose file is missing is not listed, and is the user's all the same.
    new = [name for name in names if name not in present and not os.path.lexists((destination / name).path)]
    for name in new:
        (destination / name).upload(Path(FOLDER, name))
    return new
