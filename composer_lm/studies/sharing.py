"""How several processes share the work of a sweep or a ladder: by locks in its folder, or through a database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from composer_lm.recipe.places import Place
from data_tools.common.secrets import without_secrets

# A machine may have its own value of these keys of a recipe, and its runs can still be compared with the others'.
PER_MACHINE_KEYS = ("code_paths", "loggers", "device_train_microbatch_size", "max_wall_time")


@contextmanager
def locked(file: Path) -> Iterator[bool]:
    """Whether this process has the lock. It does not wait for it."""
    lock, is_ours = FileLock(file, timeout=0), True
    try:
        lock.acquire()
    except OSError as error:  # other errors mean a file system without locks; the run warns of that
        is_ours = not isinstance(error, Timeout)
    try:
        yield is_ours
    finally:
        lock.release()


def open_storage(optuna: Any, url: str, place: Place) -> Any:
    """Optuna's database at a URL, which may be an interpolation. `place` is the top of the file that names it."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.storages.RDBStorage(OmegaConf.create({"url": url}).url)
    except Exception as error:  # each database's driver has its own
        cause = without_secrets(str(error.__cause__ or error).splitlines()[0])
        fix = "Check the URL, and that its driver is installed."
        raise (place / "storage").error(f"the study cannot be opened: {cause}. {fix}") from None
