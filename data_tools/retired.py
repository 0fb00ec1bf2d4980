"""Released names that the converter no longer uses, as thin wrappers. Only `moved.py` refers to this module.

The `write_shard` parameters once chose the process that writes a shard. There is only one now, so they are ignored.
"""

import json
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.common.mds import Entry, Rows, encode_shard, rows_start
from data_tools.common.storage import Store
from data_tools.output.journal import Journal, Tally
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.packing import PackedShard, pack
from data_tools.output.writing import add_shard, write_shards
from data_tools.tokenizing.preparation import Preparer

WriteShard = Callable[[Rows, Path], Entry]


class Preparation(Preparer):
    survey = cached_property(Preparer.run_survey)
    tokenizer = cached_property(lambda self: self._tokenizer or self.make_tokenizer(self.survey))


class FixedRows:
    """An open shard that reads any row with one system call. It has no file position, so forked workers share it."""

    def __init__(self, path: Path, shard: Entry, layout: np.dtype) -> None:
        self.layout, self.start = layout, rows_start(shard, layout)
        self.file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.file)

    def __getitem__(self, index: int) -> dict[str, Any]:
        size = self.layout.itemsize
        row = np.frombuffer(os.pread(self.file, size, self.start + index * size), self.layout)[0]
        return {name: row[name] for name in self.layout.names or ()}


class SplitsWriter:
    def __init__(self, out: Store, journal: Journal, write_shard: WriteShard, seq_len: int, info: Any) -> None:
        self._out, self._journal, self._seq_len, self._info = out, journal, seq_len, info

    def write(self, batches: Iterable[Any]) -> dict[str, Any]:
        shards = pack(batches, self._journal, self._seq_len, self._info)
        return write_shards(shards, self._out, self._journal, self._seq_len)


def write_shard(rows: Rows, folder: Path) -> Entry:
    data, entry = encode_shard(rows, "shard.00000.mds")
    (Store(str(folder)) / "shard.00000.mds").write(data)
    (Store(str(folder)) / "index.json").write(json.dumps({"shards": [entry], "version": 2}, sort_keys=True).encode())
    return entry


def shard_writer() -> AbstractContextManager[WriteShard]:
    return nullcontext(write_shard)


def store_shard(out: Store, journal: Journal, write_shard: WriteShard, split: str, rows: Rows, tally: Tally) -> None:
    add_shard(PackedShard(split, rows, tally), out, journal)


def write_labelled(
    documents: Any, labels: list[str], tokenizer: Any, seq_len: int, out: Store, journal: Journal, write_shard: Any
) -> dict[str, Any]:
    return write_shards(pack_labelled(documents, labels, tokenizer, seq_len), out, journal, seq_len)
