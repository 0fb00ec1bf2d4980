"""The files of a recipe's `code_paths`, kept in the run folder and in each checkpoint. Nothing runs these copies."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from composer_lm.checkpoints.run_folder import RunFolder
from composer_lm.checkpoints.store import Checkpoint
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

FOLDER = "code_paths"


def read_code(paths: Iterable[str]) -> dict[str, bytes]:
    """Each file's content, by the name that it is kept under."""
    files: dict[str, bytes] = {}
    for number, path in enumerate(Path(path).expanduser() for path in paths):
        name = f"{FOLDER}/{path.name}"
        files[f"{FOLDER}/{number}-{path.name}" if name in files else name] = path.read_bytes()
    return files


def keep_code(folder: RunFolder, code: Mapping[str, bytes], resumed: Checkpoint | None) -> None:
    """Copy the code to the run folder. A file that has changed since the checkpoint is reported and kept twice."""
    for name, content in code.items():
        if resumed and name in resumed.record.files and (earlier := (resumed.path / name).read_bytes()) != content:
            kept = f"{name}.until-step-{resumed.record.step}"
            Store(str(folder.claim(kept))).write(earlier)
            log.warning(
                f"The code in {Path(name).name} has changed since the checkpoint, and the new code is used. "
                f"The earlier code is in {folder.path / kept}."
            )
        folder.write(name, content)
