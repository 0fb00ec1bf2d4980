"""A split's index.json in memory. A billion rows lie in some 100,000 shards, and each rank holds their entries."""

import json
import marshal
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from data_tools.common.mds import Entry


class ShardIndex:
    """The entries are kept packed, as their dicts would take several times the memory."""

    def __init__(self, text: bytes) -> None:
        self.rows: list[int] = []  # of each shard
        self.sizes: list[int] = []  # in bytes, unpacked
        self._entries: list[bytes] = json.loads(text, object_hook=self._packed)["shards"]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: int) -> Entry:
        return marshal.loads(self._entries[number])

    def __iter__(self) -> Iterator[Entry]:
        return map(marshal.loads, self._entries)

    def _packed(self, entry: dict[str, Any]) -> Any:
        if "samples" not in entry:
            return entry
        self.rows.append(entry["samples"])
        self.sizes.append(entry.get("raw_data", {}).get("bytes", 0))  # `plan` makes up an index for absent data
        return marshal.dumps(entry)


read_index = lru_cache(1)(ShardIndex)  # finding a split looks at its index several times


def stored_name(shard: Entry) -> str:
    """The shard's file at the origin, where it may be compressed."""
    return (shard["zip_data"] or shard["raw_data"])["basename"]


class Spans:
    """Finds the part, such as a shard or a stream, in which a row lies."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.bounds = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])

    def __getitem__(self, row: int) -> tuple[int, int]:
        """The part, and the row's number in it."""
        if not 0 <= row < self.bounds[-1]:
            raise IndexError(f"There is no row {row} among {self.bounds[-1]}.")
        part = int(self.bounds.searchsorted(row, "right")) - 1
        return part, int(row - self.bounds[part])

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.bounds.searchsorted(rows, "right") - 1
