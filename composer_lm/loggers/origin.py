"""Where a run comes from, as a tracker records it: its identity, its command and its code."""

import os
import shlex
import sys
import uuid
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store


class Identity:
    """One id for a run, across resumes.

    It travels with the checkpoints. Until the run is over it is also in the run folder, as there may be none yet.
    """

    def __init__(self, run_dir: Path, tracker: str) -> None:
        self.file = Store(str(run_dir / f".{tracker}-id"))
        self.value: str | None = None

    def settle(self, recipe: dict[str, Any]) -> str:
        starts_over = recipe.get("save_overwrite") and not recipe.get("autoresume")
        if not self.value and not starts_over:
            with suppress(FileNotFoundError):
                self.value = self.file.read().decode().strip()
        self.value = self.value or uuid.uuid4().hex[:12]
        self.file.write(self.value.encode())
        return self.value

    def release(self, status: str) -> None:
        if status in ("finished", "stopped_early"):
            self.file.remove()


def command() -> list[str]:
    """This process's command line, without secrets."""
    return [_without_secret(word, before) for before, word in pairwise(["", *sys.orig_argv])]


def command_as_script() -> str:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    note = f"# A launcher ran this on each of {ranks} ranks.\n" if ranks > 1 else ""
    return f"#!/bin/sh\n{note}cd {shlex.quote(os.getcwd())}\n{shlex.join(command())}\n"


def code_files(code_paths: list[str]) -> dict[str, Path]:
    """Our own source and the recipe's `code_paths`, by name. The working folder may hold far more than code."""
    ours = [Path(__file__).parents[2] / package for package in ("composer_lm", "data_tools")]
    files = {}
    for root in (*ours, *(Path(path).expanduser().resolve() for path in code_paths)):
        for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            name = file.relative_to(root.parent).as_posix()
            files[file.as_posix().lstrip("/") if name in files else name] = file
    return files


def _without_secret(word: str, before: str) -> str:
    """A word can be `key=value`, or the value of a `--key` before it. After a bare flag it only seems to be."""
    if before.startswith("--") and "=" not in before and not word.startswith("--"):
        word = _shown(before, word)
    key, is_override, text = word.partition("=")
    return without_secrets(f"{key}={_shown(key, text)}" if is_override else word)


def _shown(key: str, text: str) -> str:
    value: Any = text
    with suppress(yaml.YAMLError, ValueError):
        value = yaml.safe_load(text)
    by_name = without_secrets(dict.fromkeys(key.lstrip("-").replace("__", ".").split("."), value))
    return next((str(hidden) for hidden in by_name.values() if hidden != value), text)
