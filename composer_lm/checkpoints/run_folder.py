"""The files of a run folder. Only rank 0 writes them."""

import fcntl
import json
import logging
import math
import os
import platform
import re
import subprocess
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from composer_lm.checkpoints import history
from composer_lm.checkpoints.attempt import Attempt
from composer_lm.checkpoints.record import HISTORY, RECIPE
from composer_lm.checkpoints.store import has_checkpoint
from data_tools.common.errors import InputError
from data_tools.common.ownership import OwnFiles, not_ours
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store, is_url

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRICS, TABLES = HISTORY
SUMMARY = "summary.json"
REPORT = "report.html"
FILES = (RECIPE, METRICS, TABLES, REPORT, SUMMARY)
_LOCK = ".lock"
_ELSEWHERE = "choose another run_dir."
_copying = threading.Lock()  # or a checkpoint's copy could land on top of the last one


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def own_files(self) -> OwnFiles:
        store = Store(str(self.path))
        return OwnFiles(store, lambda: released_files(store))

    def check(self, others: Mapping[str, bytes]) -> None:
        """Refuse a folder in which the run's files, or these `others`, would change a file that is not ours."""
        present = [name for name in (*FILES, *others) if (self.path / name).exists()]
        names = [name for name in present if name not in others or (self.path / name).read_bytes() != others[name]]
        if names and not {SUMMARY, METRICS}.intersection(present):  # `rm -r FOLDER/*` leaves our hidden list behind
            raise not_ours(Store(str(self.path / names[0])), _ELSEWHERE)
        self.own_files.check(names, _ELSEWHERE)

    def claim(self, name: str) -> Path:
        """The path of a file that is about to be written, once it is recorded as ours."""
        self.own_files.claim([name], _ELSEWHERE)
        return self.path / name

    @contextmanager
    def lock(self) -> Iterator[None]:
        """A POSIX lock ends with its process. filelock's would live on in the loader's workers after a kill."""
        Store(str(self.path)).check_writable()
        with (self.path / _LOCK).open("a+", errors="replace") as file:
            file.seek(0)
            if not re.fullmatch(r"(process \d+ on .*)?", file.read(1000)):
                raise not_ours(Store(file.name), _ELSEWHERE)
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                file.seek(0)
                raise InputError(
                    f"Another run ({file.read()}) is using {self.path}. Stop it, or choose another run_name."
                ) from None
            except OSError as error:  # some network file systems have no locks
                log.warning(f"Cannot lock {self.path} ({error.strerror}), so take care not to start this run twice.")
            file.truncate(0)
            file.write(f"process {os.getpid()} on {platform.node()}")
            file.flush()
            yield

    def write(self, name: str, data: bytes) -> None:
        Store(str(self._path_of(name))).write(data)

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        self.write(RECIPE, yaml.safe_dump(without_secrets(recipe), sort_keys=False, allow_unicode=True).encode())

    def restore_history(self, checkpoint: Path | None, shared: Store | None = None) -> history.Parts:
        """Reset the metrics and tables to the checkpoint's. Returns the parts of them that its run has stored."""
        parts: history.Parts = {}
        for name in HISTORY:
            self._path_of(name)
            stored = history.restore(self.path, name, checkpoint, shared) if checkpoint else None
            if stored is not None:
                parts |= stored
            elif name == METRICS:
                self.write(METRICS, b"")
            else:
                (self.path / name).unlink(missing_ok=True)
                self.own_files.release([name])
        return parts

    def append(self, name: str, row: dict[str, Any]) -> None:
        with self._path_of(name).open("a") as file:
            file.write(json.dumps(strict(row)) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write(SUMMARY, json.dumps({"format_version": FORMAT_VERSION, **strict(summary)}, indent=2).encode())

    def read_summary(self) -> dict[str, Any]:
        """The summary, which is empty if the run has not begun."""
        try:
            return json.loads((self.path / SUMMARY).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{self.path / SUMMARY} is damaged ({error}). Delete that file.") from None

    def copy_to(self, store: Store, attempt: Attempt | None = None, names: Collection[str] = FILES) -> None:
        """Copy the run's files, the summary last."""
        attempt, copies = attempt or Attempt(store), OwnFiles(store, lambda: released_files(store))
        with _copying:
            present = [name for name in names if (self.path / name).exists()]
            attempt.check(store)
            copies.claim(present, "choose another save_folder.")
            for name in copies.names().intersection(names).difference(present):
                (store / name).remove()
            for name in present:
                data = (self.path / name).read_bytes()
                attempt.write(store / name, data[: data.rfind(b"\n") + 1] if name in HISTORY else data)  # no half line

    def restore_summary(self, store: Store) -> None:
        """On an empty machine, download the summary that `copy_to` left."""
        if store.is_remote and not (self.path / SUMMARY).exists():
            with suppress(FileNotFoundError):
                self.write(SUMMARY, (store / SUMMARY).read())

    def pointer_to(self, checkpoints: Store) -> str:
        """How the summary names the checkpoints' folder: relative if it is inside, so that the run can be moved."""
        if checkpoints.is_remote:
            return checkpoints.url
        path, here = checkpoints.path.resolve(), self.path.resolve()
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    def checkpoints(self) -> Store | None:
        pointer = self.read_summary().get("save_folder")
        return pointer and Store(pointer if is_url(pointer) else str(self.path / pointer))

    def _path_of(self, name: str) -> Path:
        """A file that exists has been checked when the run began."""
        return self.path / name if (self.path / name).exists() else self.claim(name)


def is_run(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() or (folder / METRICS).is_file()


def released_files(folder: Store) -> list[str]:
    """The files of a run in a folder that has no list of ours: the first release's, known by its summary."""
    try:
        summary = json.loads((folder / SUMMARY).read())
        is_ours = isinstance(summary, dict) and summary.keys() >= {"format_version", "status", "step", "resumed_from"}
    except ValueError:
        return []
    except FileNotFoundError:  # the summary was copied last, so a killed run may have left the others
        is_ours = folder.is_remote and has_checkpoint(folder)
    return [name for name in FILES if (folder / name).version()] if is_ours else []


def provenance() -> dict[str, Any]:
    """The versions in use, and the commit of the working folder."""
    versions = {"python": platform.python_version()}
    for package in ("composer-lm", "torch", "mosaicml", "mosaicml-streaming", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    commit = None
    with suppress(OSError):
        commit = subprocess.run(["git", "rev-parse", "--verify", "-q", "HEAD"], capture_output=True, text=True).stdout
    return {"versions": versions, "git_commit": commit.strip() if commit else None}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict readers refuse a file that holds one."""
    if isinstance(value, dict):
        return {key: strict(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [strict(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
