"""A file object over anything that can give its bytes from a position."""

import io
from collections.abc import Callable
from typing import Any

ReadAt = Callable[[int, int], bytes | memoryview]  # takes a position and a length, and gives at least one byte


class SeekableFile(io.RawIOBase):
    def __init__(self, size: int, read_at: ReadAt) -> None:
        self._size, self._read_at, self._position = size, read_at, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_at(self._position, len(buffer)) if self._position < self._size else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
