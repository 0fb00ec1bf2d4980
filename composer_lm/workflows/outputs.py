"""A file that the user names with --out is replaced, unless the command reads it."""

from collections.abc import Iterable

from composer_lm.checkpoints.run_folder import METRICS, TABLES
from data_tools.common.errors import InputError
from data_tools.common.ownership import is_among
from data_tools.common.storage import Store


def refuse_as_output(out: str, model: str, inputs: Iterable[str]) -> None:
    file = Store(out)
    if is_among(file, inputs):
        raise InputError(f"--out {out} is the input. Choose another name.")
    if is_among(file, [f"{model.rstrip('/')}/{name}" for name in (METRICS, TABLES)]):
        raise InputError(f"--out {out} is the history of the run {model}. Choose another name.")
    if not file.is_remote and file.path.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")


def check_writable(out: str) -> None:
    """Try the file's folder, so that a bad place is reported before the model is loaded."""
    Store(out).parent.check_writable()
