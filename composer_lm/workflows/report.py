"""`report`: plot one run, or several over each other."""

from collections.abc import Sequence
from pathlib import Path

from composer_lm.checkpoints.run_folder import FILES, METRICS, REPORT, SUMMARY, RunFolder
from composer_lm.report.page import document, write_report
from data_tools.common.errors import InputError
from data_tools.common.ownership import not_ours
from data_tools.common.storage import Store, is_url


def report(runs: Sequence[str], out: str | None = None) -> Path:
    """Returns the file: by default report.html, in the folder of a single run or else in the working folder."""
    for location in (*runs, out or ""):
        if is_url(location):
            raise InputError(f"{location} is a URL, and a report reads and writes local files. Give a local path.")
    folders = [Path(run).expanduser() for run in runs]
    for folder in folders:
        if not _is_run(folder):
            inside = [str(inner) for inner in sorted(folder.glob("*")) if _is_run(inner)]
            fix = f"Name the runs in it: {' '.join(inside)}" if inside else "Name a recipe's `run_dir`."
            raise InputError(f"{folder} is not a run folder: it has no {SUMMARY} and no {METRICS}. {fix}")
    file = Path(out).expanduser() if out else (folders[0] if len(folders) == 1 else Path()) / REPORT
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file, as in --out {file / REPORT}.")
    if file.name == REPORT and _is_run(file.parent):
        RunFolder(file.parent).own_files.claim([REPORT], "name another file with --out.")
    elif (
        not out
        and file.exists()
        and not file.read_bytes().startswith(document("", "").partition("<title>")[0].encode())
    ):
        raise not_ours(Store(str(file)), "name another file with --out.")
    elif file.name in FILES and _is_run(file.parent):
        raise InputError(f"{file} is one of the run's own files. Name another with --out.")
    write_report(folders, file)
    return file


def _is_run(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() or (folder / METRICS).is_file()
