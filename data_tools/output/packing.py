"""The pack stage: cuts token ids into rows of one length, a shard at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from data_tools.common.mds import Rows
from data_tools.output import shards
from data_tools.output.journal import Tally
from data_tools.output.manifest import TokenizerInfo
from data_tools.tokenizing.dialogues import STARTS_DOCUMENT
from data_tools.tokenizing.encoding import Encoded
from data_tools.tokenizing.tokenizer import token_dtype

PADDING = 255  # marks a padding token, in place of its flags
_HEADER_BYTES = 256


class PackedShard(NamedTuple):
    split: str
    rows: Rows
    tally: Tally  # of the batches that lie wholly in this shard and those before it


class LaidOut(NamedTuple):
    ids: np.ndarray  # with the padding between dialogues
    flags: np.ndarray | None
    tally: Tally  # up to their end


@dataclass(frozen=True)
class RowLayout:
    """How ids lie in rows, and rows in shards."""

    seq_len: int
    dtype: str
    pad_id: int
    kind: str
    is_alone: bool  # whether each dialogue has a row to itself
    with_flags: bool
    shard_bytes: int

    @classmethod
    def of(
        cls, settings: dict[str, Any], seq_len: int, info: TokenizerInfo, kind: str, with_flags: bool
    ) -> "RowLayout":
        is_alone = kind == "preference" or settings.get("no_packing", False)
        return cls(seq_len, token_dtype(info.vocab_size), info.eos_id, kind, is_alone, with_flags, shards.SHARD_BYTES)

    @property
    def row_ids(self) -> int:
        """The ids in a stored row. The two dialogues of a preference are packed as two rows, and stored as one."""
        return self.seq_len * (2 if self.kind == "preference" else 1)

    @property
    def shard_rows(self) -> int:
        """The packed rows in a full shard, where a preference counts as two."""
        halves = self.row_ids // self.seq_len
        row_bytes = self.seq_len * (np.dtype(self.dtype).itemsize + self.with_flags) + 8  # with its length and offset
        return halves * max(1, (self.shard_bytes - _HEADER_BYTES) // (halves * row_bytes))

    def packer(self, rows: int) -> "Packer":
        return Packer(self.seq_len, rows, self.dtype, self.pad_id, self.with_flags)

    def lay_out(self, encoded: Encoded, before: Tally) -> LaidOut:
        _, ids, flags, ends, size, dropped, truncated = encoded
        tokens = len(ids)
        if flags is not None and tokens and self.kind != "text":
            each_end = np.append(np.flatnonzero(flags & STARTS_DOCUMENT)[1:], tokens)
            ids, flags = align_dialogues(
                ids, flags, each_end, before.position, self.seq_len, self.pad_id, self.is_alone
            )
        after = before.plus(ends, tokens, len(ids) - tokens, size, self.row_ids)
        return LaidOut(
            ids, flags, replace(after, dropped=after.dropped + dropped, truncated=after.truncated + truncated)
        )

    def finished(self, rows: Rows) -> Rows:
        if self.kind != "preference":
            return rows
        chosen = {name: column[::2] for name, column in rows.items()}
        return chosen | {f"rejected_{name}": column[1::2] for name, column in rows.items()}


def align_dialogues(
    ids: np.ndarray,
    flags: np.ndarray,
    ends: np.ndarray,
    position: int,
    seq_len: int,
    pad_id: int,
    is_alone: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Pad before each dialogue that does not fit in the rest of its row, or that `is_alone` in one.

    `position` ids come before this batch.
    """
    gaps = []
    for start, end in pairwise([0, *ends]):
        room = -position % seq_len
        gaps.append(room if is_alone or end - start > room else 0)
        position += gaps[-1] + end - start
    places = np.repeat([0, *ends[:-1]], gaps)
    return np.insert(ids, places, pad_id), np.insert(flags, places, PADDING)


class Packer:
    """Lays ids end to end, so that a document may continue from one row, and one shard, into the next."""

    def __init__(self, seq_len: int, rows: int, dtype: str, pad_id: int, with_flags: bool) -> None:
        self._seq_len = seq_len
        self._pad_id = pad_id
        self._ids = np.empty(rows * seq_len, dtype)
        self._flags = np.empty(rows * seq_len, np.uint8) if with_flags else None
        self._filled = 0

    def add(self, ids: np.ndarray, flags: np.ndarray | None) -> Iterator[Rows]:
        """The shards that these ids complete."""
        start = 0
        while start < len(ids):
            count = min(len(ids) - start, len(self._ids) - self._filled)
            source, target = slice(start, start + count), slice(self._filled, self._filled + count)
            self._ids[target] = ids[source]
            if self._flags is not None and flags is not None:
                self._flags[target] = flags[source]
            start, self._filled = source.stop, target.stop
            if self._filled == len(self._ids):
                yield self._take()

    def finish(self) -> Iterator[Rows]:
        """The last shard, with its last row padded, if any ids are left over."""
        if self._filled:
            yield self._take()

    def _take(self) -> Rows:
        filled, seq_len = self._filled, self._seq_len
        end = filled + -filled % seq_len
        self._ids[filled:end] = self._pad_id
        length = np.minimum(seq_len, filled - np.arange(0, end, seq_len)).astype(np.int32)
        rows = {"tokens": self._ids[:end].reshape(-1, seq_len), "length": length}
        if self._flags is not None:
            self._flags[filled:end] = PADDING
            flags = self._flags[:end].reshape(-1, seq_len)
            is_real = flags != PADDING
            rows |= {"flags": flags * is_real, "length": is_real.sum(axis=1, dtype=np.int32)}
        self._ids, self._filled = np.empty_like(self._ids), 0
        return rows
