"""`report`: plot one run, or several over each other."""

from collections.abc import Sequence
from pathlib import Path

from composer_lm.checkpoints.run_folder import FILES, METRICS, REPORT, SUMMARY, RunFolder, is_run
from composer_lm.report.page import document, write_report
from data_tools.common.errors import InputError
from data_tools.common.ownership import not_ours
from data_tools.common.storage import Store, is_url


def report(runs: Sequence[str], out: str | None = None) -> Path:
    """Returns the file: by default report.html, in the folder of a single run or else in the working folder."""
    for location in filter(is_url, runs):
        raise InputError(f"{location} is a URL, and a report reads and writes local files. Give a local path.")
    folders = [Path(run).expanduser() for run in runs]
    for folder in folders:
        if not is_run(folder):
            inside = [str(inner) for inner in sorted(folder.glob("*")) if is_run(inner)]
            fix = f"Name the runs in it: {' '.join(inside)}" if inside else "Name a recipe's `run_dir`."
            raise InputError(f"{folder} is not a run folder: it has no {SUMMARY} and no {METRICS}. {fix}")
    file = page_file(out, (folders[0] if len(folders) == 1 else Path()) / REPORT)
    write_report(folders, file)
    return file


def page_file(out: str | None, default: Path) -> Path:
    """Where a page may be written. Only a file that --out names is replaced if it is not a page of ours."""
    if is_url(out or ""):
        raise InputError(f"{out} is a URL, and a report reads and writes local files. Give a local path.")
    file, beginning = Path(out).expanduser() if out else default, document("", "").partition("<title>")[0].encode()
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file, as in --out {file / default.name}.")
    if file.name == default.name == REPORT and is_run(file.parent):
        RunFolder(file.parent).own_files.claim([REPORT], "name another file with --out.")
    elif not out and file.exists() and not file.read_bytes().startswith(beginning):
        raise not_ours(Store(str(file)), "name another file with --out.")
    elif file.name in FILES and is_run(file.parent):
        raise InputError(f"{file} is one of the run's own files. Name another with --out.")
    return file
