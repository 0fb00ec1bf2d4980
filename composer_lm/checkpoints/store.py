"""A run's checkpoints, on disk or in object storage: one folder each, complete once it has its record."""

import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from composer_lm.checkpoints import artifacts
from composer_lm.checkpoints.record import FILENAME, RECIPE, SHARED, Damaged, Record, is_history, measure
from data_tools.common.storage import Store

T = TypeVar("T")

_NAME = re.compile(r"ba(\d+)(-before-eval)?")
_STATE = r"state\.pt|ep\d+-ba\d+/(\.metadata(\.tmp)?|__\w+\.distcp)"
# Our files in a checkpoint's folder, and in the shared one. A user may keep others beside them.
_OF_ANY_SAVE = rf"{_STATE}|record\.json|\.record\.json\.[0-9a-f]{{8}}\.tmp|recipe\.yaml|metrics(\.rest)?\.jsonl"
_OWN_FILE = re.compile(rf"{_OF_ANY_SAVE}|tables(\.rest)?\.jsonl|(tokenizer|architecture|code_paths)/.+")
_SHARED_FILE = re.compile(rf"{SHARED}/ba\d+-[0-9a-f]{{8}}/((metrics|tables)\.jsonl|frozen/({_STATE}))")
_AT_ONCE = 4  # files; a large one travels in several parts at once itself


def step_of(name: str) -> int:
    return int(name.removeprefix("ba").partition("-")[0])


def age_order(name: str) -> tuple[int, bool]:
    return step_of(name), "-" not in name


def is_checkpoint_file(name: str) -> bool:
    """Whether a save could write, and retention remove, the file of this name in a `save_folder`."""
    folder, _, rest = name.partition("/")
    return bool((_NAME.fullmatch(folder) and _OWN_FILE.fullmatch(rest)) or _SHARED_FILE.fullmatch(name))


def in_parallel(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE, "transfer") as pool:
        return list(pool.map(work, names))


def shared_beside(checkpoint: Store) -> Store:
    """The folder of a checkpoint's shared files. An artifact and a download hold their own."""
    if checkpoint.url.startswith(artifacts.PREFIX):
        return checkpoint / SHARED
    if not checkpoint.is_remote and (checkpoint.path / SHARED).is_dir():
        return checkpoint / SHARED
    return replace(checkpoint, url=checkpoint.place).parent / SHARED


def stored_files(checkpoint: Store, record: Record) -> dict[str, Store]:
    """Where each file of a checkpoint is, by its name in a copy that holds the shared ones too."""
    shared = shared_beside(checkpoint)
    return {name: checkpoint / name for name in record.files} | {f"{SHARED}/{n}": shared / n for n in record.shared}


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint on the local disk."""

    record: Record
    path: Path
    shared: Store | None = None  # where its shared files are stored; a long history is left there

    @classmethod
    def fetch(
        cls, folder: Store, scratch: Path, needed: Callable[[Path], Collection[str]] | None = None
    ) -> "Checkpoint":
        """Check the files against the record, after downloading them to `scratch` if they are remote.

        Given a folder of sharded state, `needed` names the files in it that will be read. The others are left out.
        """
        path = scratch if folder.is_remote else folder.path
        try:
            record = Record.decode(data := (folder / FILENAME).read())
        except FileNotFoundError:
            raise Damaged(f"{FILENAME} is missing") from None
        frozen = {f"{SHARED}/{name}": measures for name, measures in record.shared.items() if not is_history(name)}
        expected, stored = record.files | frozen, stored_files(folder, record)
        local = {name: path / name if folder.is_remote else stored[name].path for name in expected}

        def get(name: str) -> None:
            _verify(name, stored[name], local[name], expected[name])

        shards = {name for name in expected if needed and name.endswith(".distcp")}
        in_parallel(get, (name for name in expected if name not in shards))
        if needed:
            folders = (file.parent for file in local.values() if file.name == ".metadata")
            wanted = {each / name for each in folders for name in needed(each)}
            in_parallel(get, (name for name in shards if local[name] in wanted))
        if folder.is_remote:
            (path / FILENAME).write_bytes(data)
        return cls(record, path, shared_beside(folder))

    def read_recipe(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / RECIPE).read_bytes())


def _verify(name: str, stored: Store, path: Path, expected: dict[str, Any]) -> None:
    try:
        if stored.is_remote:
            stored.patient().download(path)
        found = measure(path)
    except FileNotFoundError:
        if name.startswith(f"{SHARED}/"):
            raise Damaged(f"{stored} is missing, which holds its frozen weights and must be copied with it") from None
        raise Damaged(f"{name} is missing") from None
    if found["bytes"] != expected["bytes"]:
        raise Damaged(f"{name} has {found['bytes']:,} bytes, not {expected['bytes']:,}")
    if found != expected:
        raise Damaged(f"{name} does not match its checksum")


@dataclass(frozen=True)
class CheckpointStore:
    """The folder or URL that holds a run's checkpoints."""

    store: Store

    def folders(self, files: Collection[str] | None = None) -> dict[str, bool]:
        """Each checkpoint's name, oldest first, and whether it is complete. `files` saves listing the store again."""
        files = self.store.files() if files is None else files
        names = {file.partition("/")[0] for file in filter(is_checkpoint_file, files)} - {SHARED}
        return {name: f"{name}/{FILENAME}" in files for name in sorted(names, key=age_order)}

    def complete(self) -> list[str]:
        return [name for name, is_complete in self.folders().items() if is_complete]

    def record(self, name: str) -> Record:
        return Record.decode((self.store / name / FILENAME).read())

    def publish(self, record: Record) -> None:
        """Write a record whoever owns the folder. Kept for the first release: a run writes through its `Attempt`."""
        (self.store / record.name / FILENAME).write(record.encode())

    def remove(self, name: str, like: Record | None = None) -> None:
        """Remove only a checkpoint's own files. If it has no record, they are those of one `like` it."""
        files = {file for file in (self.store / name).files() if _OWN_FILE.fullmatch(file)}
        with suppress(FileNotFoundError, Damaged):
            like = self.record(name)
            files |= like.files.keys()
        if like:
            files = {file for file in files if file in like.files or re.fullmatch(_OF_ANY_SAVE, file)}
        self.remove_files([f"{name}/{FILENAME}"])  # first, so that an interrupted removal leaves it absent, not damaged
        self.remove_files([f"{name}/{file}" for file in files - {FILENAME}])

    def remove_files(self, names: Collection[str]) -> None:
        """Remove these files, and on a disk the folders that they leave empty."""
        in_parallel(lambda name: (self.store / name).remove(), names)
        folders = {folder for name in names for folder in Path(name).parents[:-1]}
        for folder in () if self.store.is_remote else sorted(folders, reverse=True):
            with suppress(OSError):
                (self.store.path / folder).rmdir()


def has_checkpoint(store: Store) -> bool:
    """Whether any record in a folder is one of ours."""
    checkpoints = CheckpointStore(store)
    for name in reversed(checkpoints.complete()):
        with suppress(Damaged, FileNotFoundError):
            return bool(checkpoints.record(name))
    return False
