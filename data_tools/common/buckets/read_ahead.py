"""Reads an object from any place, without a copy on disk."""

from collections.abc import Callable

from data_tools.common.buckets.transfers import PART_BYTES
from data_tools.common.errors import InputError

_FIRST_BYTES = 2**18


class ReadAhead:
    """Fetches more at a time for as long as the object is read in order. `get` also gives the object's version."""

    def __init__(self, name: str, get: Callable[[int, int], tuple[bytes, str]]) -> None:
        self._name, self._get = name, get
        self._block, self._start, self._version, self._ahead = b"", 0, "", 0

    def read_at(self, position: int, length: int) -> memoryview:
        if not 0 <= position - self._start < len(self._block):
            is_in_order = self._block and position == self._start + len(self._block)
            self._ahead = min(2 * self._ahead, PART_BYTES) if is_in_order else _FIRST_BYTES
            self._block, version = self._get(position, min(max(length, self._ahead), PART_BYTES))
            if not self._block or self._version not in ("", version):
                raise InputError(f"{self._name} was replaced while it was read. Once it is final, run again.")
            self._start, self._version = position, version
        return memoryview(self._block)[position - self._start :][:length]
