"""The pack stage: cuts token ids into rows of one length, a shard at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_tools.common.mds import Rows
from data_tools.output import shards
from data_tools.output.journal import Journal, Tally
from data_tools.output.manifest import TokenizerInfo
from data_tools.tokenizing.dialogues import STARTS_DOCUMENT
from data_tools.tokenizing.encoding import Encoded
from data_tools.tokenizing.tokenizer import token_dtype

PADDING = 255  # marks a padding token, in place of its flags
_HEADER_BYTES = 256


class PackedShard(NamedTuple):
    split: str
    rows: Rows  # empty if a split ends exactly with its last shard, and only the tally is left to record
    tally: Tally  # of the batches that lie wholly in this shard and those before it


def pack(
    batches: Iterable[Encoded], journal: Journal, seq_len: int, info: TokenizerInfo, kind: str = "dialogue"
) -> Iterator[PackedShard]:
    """Fill shards that continue the journal's. The batches start with the first that its shards do not hold in full."""
    dtype, halves = token_dtype(info.vocab_size), 2 if kind == "preference" else 1  # of a row, each of `seq_len`
    is_alone = kind == "preference" or journal.settings.get("no_packing", False)
    tallies = dict(journal.tallies)
    written = {split: journal.rows(split) * halves * seq_len for split in journal.shards}
    packers: dict[str, Packer] = {}
    finished = _side_by_side if kind == "preference" else dict
    for split, ids, flags, ends, size, dropped, truncated in batches:
        if split not in packers:
            row_bytes = seq_len * (np.dtype(dtype).itemsize + (flags is not None)) + 8  # with its length and offset
            capacity = halves * max(1, (shards.SHARD_BYTES - _HEADER_BYTES) // (halves * row_bytes))
            packers[split] = Packer(seq_len, capacity, dtype, info.eos_id, with_flags=flags is not None)
        before, tokens = tallies.get(split, Tally()), len(ids)
        if flags is not None and tokens and kind != "text":
            each_end = np.append(np.flatnonzero(flags & STARTS_DOCUMENT)[1:], tokens)
            ids, flags = align_dialogues(ids, flags, each_end, before.position, seq_len, info.eos_id, is_alone)
        after = before.plus(ends, tokens, len(ids) - tokens, size, halves * seq_len)
        tallies[split] = replace(after, dropped=before.dropped + dropped, truncated=before.truncated + truncated)
        skip = max(0, written.get(split, 0) - before.position)  # what an earlier run wrote of this batch
        for rows in packers[split].add(ids[skip:], None if flags is None else flags[skip:]):
            yield PackedShard(split, finished(rows), before)
    for split, packer in packers.items():
        yield PackedShard(split, finished(next(packer.finish(), {})), tallies[split])


def _side_by_side(rows: Rows) -> Rows:
    """Each chosen dialogue, and the rejected one after it, as one row."""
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
