"""Reads the files in zip and tar archives in place."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

from data_tools.common.errors import InputError
from data_tools.common.seekable import SeekableFile
from data_tools.inputs.choosing import NOTHING_CHOSEN, Chooser
from data_tools.inputs.formats import ARCHIVES
from data_tools.inputs.source import DAMAGE, Source

# Readers go back to a file's start, and in a compressed archive that means decompressing all before it again.
_HELD_BYTES = 40 * 2**20
_DEEPEST = 3  # archives within archives
_OFFICE_FILES = {"[Content_Types].xml", "mimetype"}  # documents and e-books are zip archives with one of these

_Member = tuple[str, int, Callable[[], Any]]  # a path, a size, and a way to open it


def files_in(source: Source, chooser: Chooser, depth: int = 0) -> Iterator[Source]:
    """The file itself or, for an archive, the chosen files in it. Each can be read until the next is asked for."""
    if source.format not in ARCHIVES:
        chooser.choices.formats.add(source.format)
        yield source
        return
    is_empty = True
    for path, size, open_member in _zip_members(source) if source.format == "zip" else _tar_members(source):
        name, format = f"{source.name}/{path}", chooser.format_within(path, archive=source.name)
        # MDS shards and token files are known by the names of other files, or go to a split by their own.
        if format in (None, "mds", "tokens") or size < 0 or (format in ARCHIVES and depth == _DEEPEST):
            chooser.choices.skip(name)
            continue
        is_empty = False
        with _checked(source, open_member) as file:
            held = _checked(source, file.read, min(size + 1, _HELD_BYTES))
            opener = partial(SeekableFile, size, partial(_read_member, source, file, held))
            member = replace(source, name=name, format=str(format), size=size, on_read=None, opener=opener)
            yield from files_in(member, chooser, depth + 1)
    if is_empty and not (depth or source.is_in_folder):
        raise InputError(NOTHING_CHOSEN.format(source.name))


def _zip_members(source: Source) -> Iterator[_Member]:
    """The members sorted by name, as the files of a folder are."""
    with source.open_seekable() as file, _checked(source, zipfile.ZipFile, file) as archive:
        for member in archive.infolist():
            member.filename = member.filename.replace("\\", "/")  # as some Windows programs write it
        if _OFFICE_FILES.intersection(archive.namelist()):
            raise InputError(
                f"{source.name} is an office document or an e-book. Save it as text, or, if it is a spreadsheet, "
                "give it its suffix."
            )
        for member in sorted(archive.infolist(), key=lambda member: member.filename.split("/")):
            if member.flag_bits & 1:
                raise InputError(f"{source.name} needs a password. Unpack it, and give the folder.")
            if not member.is_dir():
                is_link = member.external_attr >> 28 == 0o12
                yield member.filename, -1 if is_link else member.file_size, partial(archive.open, member)
                if source.on_read:
                    source.on_read(member.compress_size)


def _tar_members(source: Source) -> Iterator[_Member]:
    """The members in their stored order, the only one in which a compressed archive can be read."""
    with source.open() as file, _checked(source, partial(tarfile.TarFile, fileobj=file)) as archive:
        while member := _checked(source, archive.next):
            archive.members.clear()  # or else it holds every header
            if not member.isdir():
                size = member.size if member.isfile() else -1
                yield member.name.removeprefix("./"), size, partial(archive.extractfile, member)
        # tarfile takes a header that is missing or damaged for the end. A whole archive ends in blocks of zeros.
        if file.tell() != archive.offset + tarfile.BLOCKSIZE or any(map(any, iter(partial(file.read, 2**16), b""))):
            raise source.damaged("it does not end as a tar archive does")


def _checked(archive: Source, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except NotImplementedError as error:
        raise InputError(f"Cannot read {archive.name}: {error}. Unpack it, and give the folder.") from None
    except (zipfile.BadZipFile, tarfile.TarError, *DAMAGE) as error:
        raise archive.damaged(error) from None


def _read_member(archive: Source, file: IO[bytes], held: bytes, position: int, length: int) -> bytes:
    if position < len(held):
        return held[position : position + length]
    _checked(archive, file.seek, position)
    return _checked(archive, file.read, length)
