"""One input file and its bytes: downloaded if it is remote, and decompressed if it is compressed."""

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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from backports import zstd

from data_tools.common.errors import InputError
from data_tools.common.storage import Store, is_url

BLOCK = 2**18
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
# By a file's first bytes, since pipes have no names, and browsers decompress a .gz without renaming it.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    # pzstd's files begin with a skippable frame, and those of `zstd --long` need a large window.
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


@dataclass(frozen=True)
class Source:
    name: str  # a path or a URL, as messages show it
    format: str
    size: int
    scratch: Path
    copy: Path | None = None  # where the content of a pipe is saved
    on_read: Callable[[int], object] | None = None
    loads_all_columns: bool = False  # or else a table's reader leaves out those that no record is made from

    @property
    def identity(self) -> str:
        return self.name if is_url(self.name) else os.path.realpath(self.copy or self.name)

    def scratch_file(self, suffix: str) -> Path:
        return self.scratch / f"input-{hashlib.sha256(os.fsencode(self.identity)).hexdigest()[:24]}.{suffix}"

    def path(self) -> Path:
        """Where it is on disk. An object is downloaded when it is first needed, and kept for the next pass."""
        if not is_url(self.name):
            return self.copy or Path(self.name)
        download = self.scratch_file("download")
        if not download.exists():
            Store(self.name).patient().download(download)
        return download

    @contextmanager
    def open(self, metered: bool = True) -> Iterator[io.BufferedReader]:
        """The decompressed bytes. Reading them counts as progress if `metered`."""
        try:
            with _MeteredFile(self.path()) as raw:
                raw.on_read = self.on_read if metered else None
                file: Any = io.BufferedReader(raw, BLOCK)
                # Token ids can begin with any bytes, so a token file is compressed only if its name says so.
                head = file.peek(10) if self.format != "tokens" or COMPRESSED_SUFFIX.search(self.name) else b""
                decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)
                yield io.BufferedReader(decompress(file), BLOCK) if decompress else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.strerror:
                raise InputError(f"Cannot read {self.name}: {error.strerror}. Fix that, or leave it out.") from None
            raise InputError(f"{self.name} is damaged or cut short ({error}). Copy or download it again.") from None

    def head(self, size: int = 2**14) -> bytes:
        with self.open(metered=False) as file:
            return file.read(size)

    def seekable_path(self) -> Path:
        """The decompressed bytes as a file, for formats that are read from their end."""
        if not COMPRESSED_SUFFIX.search(self.name) and not self.copy:
            return self.path()
        unpacked = self.scratch_file("unpacked")
        with self.open(metered=False) as file, unpacked.open("wb") as out:
            shutil.copyfileobj(file, out)
        return unpacked


class _MeteredFile(io.FileIO):
    """A file that reports how many bytes are read from it."""

    on_read: Callable[[int], object] | None = None

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if self.on_read:
            self.on_read(count)
        return count
