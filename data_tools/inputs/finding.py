"""Expands the user's inputs, which may be folders, globs, URLs or pipes, into files."""

import glob
import hashlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from wcmatch.glob import DOTGLOB, GLOBSTAR, globmatch

from data_tools.common.buckets.bucket import Status
from data_tools.common.errors import InputError
from data_tools.common.storage import Store, is_url
from data_tools.common.work import WORK_FOLDER
from data_tools.inputs import hub
from data_tools.inputs.choosing import NOTHING_CHOSEN, Choices, Chooser
from data_tools.inputs.formats import (
    ARCHIVES,
    UNREADABLE,
    format_by_content,
    format_by_name,
    is_bookkeeping,
    recognise,
    unread_kind,
)
from data_tools.inputs.mds import listed_shards
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.source import Source, local_version

_WILDCARD = re.compile(r"[*?\[]")
_NO_FILE = Status("", -1)


@dataclass
class Finder:
    options: ReadOptions
    is_output: Callable[[Path], bool]
    scratch: Path
    skipped: list[Source] = field(default_factory=list)
    saw_folder: bool = False
    _pipes: set[str] = field(default_factory=set)
    as_first_release: bool = False

    def __post_init__(self) -> None:
        self.chooser = Chooser(self.options, Choices(), self.as_first_release)

    def find(self, inputs: Sequence[str], split: str) -> list[Source]:
        """The files of these inputs, in the order given, and sorted by name within a folder."""
        sources = []
        for name in map(str, inputs):
            try:
                skipped, found = len(self.skipped), list(self._expand(name, split))
            except OSError as error:
                raise InputError(f"Cannot read {error.filename or name}: {error.strerror}. Fix that.") from None
            is_excluded = [source.name for source in self.skipped[skipped:]] == [name]  # e.g. from a shell's glob
            if not found and not is_excluded:
                raise InputError(NOTHING_CHOSEN.format(name))
            sources += found
        if inputs and not sources:
            raise InputError(NOTHING_CHOSEN.format(f"the {split} input"))
        return sources

    def _expand(self, name: str, split: str) -> Iterator[Source]:
        if name == "-":
            yield self._piped("standard input", sys.stdin.buffer)
        elif name.startswith(hub.SCHEME):
            yield Source(hub.with_split(name, split, self.options), "hf", 0, self.scratch, version=uuid.uuid4().hex)
        elif is_url(name):
            yield from self._remote(name)
        elif os.path.isdir(name := os.path.expanduser(name)):
            yield from self._folder(str(Path(name)), dict(self._files_below(Path(name))))
        elif os.path.isfile(name):
            yield from self._unless_excluded(name, _status(name))
        elif os.path.exists(name):
            with open(name, "rb") as pipe:
                yield self._piped(name, pipe)
        else:
            yield from self._local_glob(name)

    def _local_glob(self, pattern: str) -> Iterator[Source]:
        matches = sorted(map(Path, glob.glob(pattern, recursive=True)))
        if not matches:
            raise InputError(f"The input '{pattern}' does not exist. Check its path, which is read from {Path.cwd()}.")
        for path in matches:
            if path.is_dir() and "**" not in pattern:  # or else its files match too
                yield from self._folder(str(path), dict(self._files_below(path)))
            elif path.is_file() and not self.is_output(path):
                yield from self._matched(str(path), _status(path), pattern)

    def _remote(self, url: str) -> Iterator[Source]:
        url = url.rstrip("/")
        if _WILDCARD.search(url):
            folder = _fixed_folder(url)
            matches = partial(globmatch, patterns=url.removeprefix(folder), flags=GLOBSTAR | DOTGLOB)
            listed = _objects_below(folder.removesuffix("/"))
            files = {name: status for name, status in listed.items() if matches(name.removeprefix(folder))}
            for name, status in files.items():
                yield from self._matched(name, status, url)
        elif files := _objects_below(url):
            yield from self._folder(url, files)
        else:
            with suppress(FileNotFoundError):
                files = {url: Store(url).status()}
                yield from self._unless_excluded(url, files[url])
        if not files:
            raise InputError(f"The input {url} does not exist. Check the bucket and the path.")

    def _piped(self, name: str, pipe: BinaryIO) -> Source:
        if name in self._pipes:
            raise InputError(f"{name.capitalize()} is given twice, and can be read only once. Save it to a file.")
        self._pipes.add(name)
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix="input-pipe-", dir=self.scratch, delete=False) as out:
            shutil.copyfileobj(pipe, out)
        with (copy := Path(out.name)).open("rb") as file:
            version = hashlib.file_digest(file, "sha256").hexdigest()
        return self._identified(Source(name, "", copy.stat().st_size, self.scratch, copy, version=version), None)

    def _unless_excluded(self, name: str, status: Status, pattern: str = "") -> Iterator[Source]:
        folder = _fixed_folder(pattern or name).removeprefix("./")
        if self.chooser.excludes(name.removeprefix("./").removeprefix(folder), folder):
            self.skipped.append(self._source(name, UNREADABLE, status))
        else:
            yield self._identified(self._source(name, "", status), self.chooser.format_of(name))

    def _matched(self, name: str, status: Status, pattern: str) -> Iterator[Source]:
        if self.chooser.format_of(name) == UNREADABLE and not self.options.format:
            self.skipped.append(self._source(name, UNREADABLE, status))
        else:
            yield from self._unless_excluded(name, status, pattern)

    def _identified(self, source: Source, by_name: str | None) -> Source:
        """The source with its format. --format says what the files are, and in an archive those are its members."""
        format = by_name or format_by_content(source.head())
        is_archive = format in ARCHIVES and (by_name or self.options.format != "spreadsheet")  # which is a zip too
        format = format if is_archive else self.options.format or format
        if format == UNREADABLE:
            kind = unread_kind(source.name) or recognise(source.head()) or "XML"
            raise InputError(
                f"{source.name} is {kind}, which the converter does not read. Save it as text, CSV or JSONL, "
                "or say what it is with --format."
            )
        return replace(source, format=format)

    def _source(self, name: str, format: str, status: Status, is_in_folder: bool = False) -> Source:
        return Source(name, format, status.size, self.scratch, version=status.version, is_in_folder=is_in_folder)

    def _folder(self, folder: str, files: dict[str, Status]) -> Iterator[Source]:
        self.saw_folder = True
        formats = {name: format_by_name(name) for name in files}
        shards, has_arrow = _mds_shards(formats), "arrow" in formats.values()
        for name, status in files.items():
            if (formats[name] == "mds" and name not in shards) or is_bookkeeping(name, bool(shards), has_arrow):
                continue
            format = self.chooser.format_within(name.removeprefix(f"{folder}/"), folder=folder)
            if format and status is not _NO_FILE:
                yield self._source(name, format, status, is_in_folder=True)
            else:
                self.skipped.append(self._source(name, UNREADABLE, status))

    def _files_below(self, folder: Path, above: frozenset[str] = frozenset()) -> Iterator[tuple[str, Status]]:
        """Each file, following links. A hidden folder such as .git, or a link loop, is listed once, as `_NO_FILE`."""
        above |= {os.path.realpath(folder)}
        for path in (folder / name for name in sorted(os.listdir(folder)) if name != WORK_FOLDER):
            if path.is_dir() and not path.name.startswith(".") and os.path.realpath(path) not in above:
                yield from self._files_below(path, above)
            elif not self.is_output(path):
                yield str(path), _status(path) if path.is_file() else _NO_FILE


def _fixed_folder(pattern: str) -> str:
    """The folders before the first wildcard, with the slash after them."""
    return "".join(_WILDCARD.split(pattern)[0].rpartition("/")[:2])


def _status(path: str | Path) -> Status:
    file = os.stat(path)
    return Status(local_version(file), file.st_size)


def _objects_below(folder: str) -> dict[str, Status]:
    listed = Store(folder).listing()
    return {f"{folder}/{name}": status for name, status in listed.items() if WORK_FOLDER not in name.split("/")}


def _mds_shards(files: dict[str, str | None]) -> set[str]:
    """One file for each MDS shard, though streaming may have left both a compressed and a decompressed copy."""
    shards = set()
    for folder in sorted({os.path.dirname(name) for name in files if files[name] == "mds"}):
        for shard in listed_shards(folder or "."):
            names = [os.path.join(folder, name) for name in shard["names"]]
            present = [name for name in names if name in files]
            if not present:
                raise InputError(f"{names[-1]} is missing, though index.json lists it. Copy the whole folder.")
            shards.add(present[0])
    return shards
