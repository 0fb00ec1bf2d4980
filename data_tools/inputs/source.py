"""One input file and its bytes, wherever it is stored, and decompressed if it is compressed."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from backports import zstd

from data_tools.common.errors import InputError
from data_tools.common.seekable import SeekableFile
from data_tools.common.storage import PATIENT, Store, is_url

BLOCK = 2**18
_HEAD_BYTES = 2**14
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # what decompressing may raise
# By a file's first bytes, since pipes have no names, and browsers decompress a .gz without renaming it.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    # pzstd's files begin with a skippable frame, and those of `zstd --long` need a large window.
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


@dataclass
class Span:
    """The lines of a file that begin within a range of its bytes."""

    start: int
    stop: int
    lines: int = field(default=0, repr=False)  # how many they are, once they are read


@dataclass(frozen=True)
class Source:
    name: str  # a path or a URL, as messages show it
    format: str
    size: int
    scratch: Path
    copy: Path | None = None  # where the content of a pipe is saved
    on_read: Callable[[int], object] | None = None
    loads_all_columns: bool = False  # or else a table's reader leaves out those that no record is made from
    version: str = ""  # changes whenever the content may have
    span: Span | None = None  # if only a part of it is to be read
    opener: Callable[[], Any] | None = None  # of a file that is in an archive, or in memory
    is_in_folder: bool = False  # or else the user has named it
    base: str = field(default_factory=os.getcwd)  # the folder that a relative name starts from, also on a worker
    known_head: bytes | None = field(default=None, repr=False)  # what `head()` gives, if it has been read

    @property
    def store(self) -> Store:
        return Store(self.name if is_url(self.name) else os.path.join(self.base, self.copy or self.name), PATIENT)

    @property
    def stored_bytes(self) -> int:
        """The size of the file, or of the span of it that is read."""
        return self.span.stop - self.span.start if self.span else self.size

    @property
    def identity(self) -> str:
        return self.name if is_url(self.name) else os.path.realpath(self.store.url)

    def scratch_file(self, suffix: str) -> Path:
        return self.scratch / f"input-{hashlib.sha256(os.fsencode(self.identity)).hexdigest()[:24]}.{suffix}"

    def path(self) -> Path:
        """Where it is on disk. An object is downloaded when this is first asked."""
        if not is_url(self.name):
            return self.copy or Path(self.name)
        download = self.scratch_file("download")
        if not download.exists():
            self.store.download(download)
        return download

    @contextmanager
    def open(self, metered: bool = True) -> Iterator[io.BufferedReader]:
        """The decompressed bytes. Reading them counts as progress if `metered`."""
        with self.open_stored(metered) as file:
            # Token ids can begin with any bytes, so a token file is compressed only if its name says so.
            head = file.peek(10) if self.format != "tokens" or COMPRESSED_SUFFIX.search(self.name) else b""
            decompress = _decompressor(head)
            yield io.BufferedReader(decompress(file), BLOCK) if decompress else file

    @contextmanager
    def open_stored(self, metered: bool = True) -> Iterator[io.BufferedReader]:
        """The bytes as they are stored."""
        try:
            with self.opener() if self.opener else self.store.open(self.size) as raw:
                if metered and self.on_read:
                    raw = SeekableFile(self.size, partial(_read_metered, raw, self.on_read))
                yield io.BufferedReader(raw, BLOCK)
        except DAMAGE as error:
            if isinstance(error, OSError) and error.strerror:
                raise InputError(f"Cannot read {self.name}: {error.strerror}. Fix that, or leave it out.") from None
            raise self.damaged(error) from None

    @contextmanager
    def open_seekable(self) -> Iterator[io.BufferedReader]:
        """The decompressed bytes, for formats that are read from their end."""
        with self.seekable_path().open("rb") if self.is_compressed() else self.open_stored(metered=False) as file:
            yield file

    def is_compressed(self) -> bool:
        with self.open_stored(metered=False) as file:
            return _decompressor(file.peek(10)) is not None

    def head(self, size: int = _HEAD_BYTES) -> bytes:
        if self.known_head is not None and size <= _HEAD_BYTES:
            return self.known_head[:size]
        with self.open(metered=False) as file:
            return file.read(size)

    def seekable_path(self) -> Path:
        """The decompressed bytes as a file on disk."""
        if not (self.opener or self.is_compressed()):
            return self.path()
        unpacked = self.scratch_file("unpacked")
        with self.open(metered=False) as file, unpacked.open("wb") as out:
            shutil.copyfileobj(file, out)
        return unpacked

    def damaged(self, cause: object) -> InputError:
        return InputError(f"{self.name} is damaged or cut short ({cause}). Copy or download it again.")


def local_version(status: os.stat_result) -> str:
    """A file's size and time. The inode is left out, as a network disk may number it differently on each machine."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def _read_metered(file: Any, on_read: Callable[[int], object], position: int, length: int) -> bytes:
    file.seek(position)
    on_read(len(data := file.read(length)))
    return data
