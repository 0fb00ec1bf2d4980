"""Composer's text log, kept in the run folder and across resumes."""

import itertools
import re
from pathlib import Path

from composer import Logger, State, loggers
from composer.utils import dist, format_name_with_dist

from composer_lm.checkpoints.run_folder import FILES
from data_tools.common.ownership import not_ours
from data_tools.common.storage import Store

_FIRST_LINE = re.compile(rb"\s*(\[(stdout|stderr|table|hyperparameter|metric\]\[batch=\w+)\]: |\Z)")


class FileLogger(loggers.FileLogger):
    """Composer's empties any file of that name, whatever its `overwrite` says."""

    def init(self, state: State, logger: Logger) -> None:
        path = Path(format_name_with_dist(self.filename_format, run_name=state.run_name))
        if path.exists():
            if not _is_text_log(path):
                raise not_ours(Store(str(path)), "give the file logger another `filename`.")
            numbered = (path.with_name(f"{path.name}.{n}") for n in itertools.count(1))
            path.rename(next(old for old in numbered if not old.exists()))
        super().init(state, logger)


def text_file(run_dir: Path, filename: str = "log-rank{rank}.txt", flush_interval: int = 100) -> FileLogger:
    """Write metrics, stdout and stderr to a text file. Composer would overwrite it, so an earlier one gets a number.

    Args:
        filename: relative to the run folder.
        flush_interval: the steps between two flushes.
    """
    path = run_dir / filename.replace("{rank}", str(dist.get_global_rank()))
    if path.resolve() in ((run_dir / name).resolve() for name in FILES):
        raise ValueError(f"the run itself writes {filename}. Give another `filename`.")
    return FileLogger(str(path), flush_interval=flush_interval, log_traces=False)


def _is_text_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_FIRST_LINE.match(file.read(4096)))
