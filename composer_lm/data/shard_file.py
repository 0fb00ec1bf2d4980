"""Reads a shard's rows, and gives out no byte that has not been verified."""

import os
import struct
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from streaming.base.hashing import get_hash

from data_tools.common.disk import version_from
from data_tools.common.mds import Entry, row_layout, rows_start

_VERIFICATIONS = 4  # for one read; each rename, link or eviction of a file asks for another


class WrongShard(Exception):
    """The file is not the one that the run began with. The text completes "The shard ..."."""


class ShardFile:
    """The open file is hashed, and hashed again whenever the file system says that it may be another, or changed.

    It has no file position, so forked workers share it. `reader` is streaming's, and decodes rows of varying size.
    `version` is the one that a file had at the start, which must stand in for a hash where the index has none.
    """

    def __init__(self, path: Path, entry: Entry, reader: Any, is_cached: bool, version: str | None = None) -> None:
        self.path, self._reader, self._is_cached, self._version = path, reader, is_cached, version
        self._size, self._hashes = entry["raw_data"]["bytes"], entry["raw_data"]["hashes"]
        self._layout = row_layout(entry)
        self._start = rows_start(entry, self._layout) if self._layout else 0
        self._descriptor = -1
        self._closer: weakref.finalize | None = None
        self._verified: tuple[int, ...] = ()

    def __getitem__(self, index: int) -> dict[str, Any]:
        if layout := self._layout:
            row = np.frombuffer(self._read(self._start + index * layout.itemsize, layout.itemsize), layout)[0]
            return {name: row[name] for name in layout.names or ()}
        start, end = struct.unpack("<II", self._read(4 * index + 4, 8))
        return self._reader.decode_sample(self._read(start, end - start))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": -1, "_closer": None}

    @property
    def is_open(self) -> bool:
        return self._closer is not None

    def open(self) -> None:
        self._descriptor = os.open(self.path, os.O_RDONLY)
        self._closer = weakref.finalize(self, os.close, self._descriptor)

    def close(self) -> None:
        if self._closer:
            self._closer()
        self._descriptor, self._closer = -1, None

    def _read(self, start: int, size: int) -> bytes:
        descriptor = self._descriptor
        for _ in range(_VERIFICATIONS):
            data = os.pread(descriptor, size, start)
            status = os.fstat(descriptor)  # after the read, so that it shows a write during it
            # No program can set the time of the last change, as it can that of the last write.
            stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if stamp == self._verified:
                return data
            if not self._is_cached:  # the cache's files are never rewritten in place, and are always new
                _wait_for_the_clock(status.st_ctime_ns)
            self._verify(descriptor, status)
            self._verified = stamp
        raise WrongShard("keeps changing")

    def _verify(self, descriptor: int, status: os.stat_result) -> None:
        data = b""
        while status.st_size == self._size and (more := os.pread(descriptor, self._size - len(data), len(data))):
            data += more
        if self._hashes:
            if len(data) != self._size or any(get_hash(name, data) != value for name, value in self._hashes.items()):
                raise WrongShard("does not match its hash")
        elif len(data) != self._size:
            raise WrongShard("does not have the size in its index")
        elif self._version not in (None, version_from(status)):
            raise WrongShard("has been replaced")
        else:
            self._hashes = {"xxh64": xxhash.xxh64_hexdigest(data)}


def _wait_for_the_clock(changed_ns: int) -> None:
    """Wait out the tick of the file system's clock: a second write within it would not change the file's times."""
    tick = 0.01 if changed_ns % 10**9 else 1.0
    if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
        time.sleep(tick - age)
