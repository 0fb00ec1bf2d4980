"""Released names that the converter no longer uses, as thin wrappers. Only `moved.py` refers to this module.

The `write_shard` parameters once chose the process that writes a shard. There is only one now, so they are ignored.
"""

import json
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.common.cluster import cluster_at
from data_tools.common.mds import Entry, Rows, encode_shard, rows_start
from data_tools.common.storage import Store
from data_tools.common.workers import Workers
from data_tools.filters.measures import Measured
from data_tools.filters.selection import Selection
from data_tools.filters.survey import Survey, Surveyor
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.plain_text import text_records_with_lines
from data_tools.inputs.source import Source
from data_tools.output.assembly import write_batches
from data_tools.output.journal import Journal, Tally
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.packing import PackedShard, RowLayout
from data_tools.output.writing import add_shard, write_shards
from data_tools.tokenizing.batches import Batch
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.encoding import Encoded, Encoder
from data_tools.tokenizing.preparation import Preparer, TokenizerMaker

EncodeAll = Callable[[Encoder, Iterable[Batch]], Iterator[Encoded]]
WriteShard = Callable[[Rows, Path], Entry]


class Preparation:
    def __init__(
        self,
        corpus: Corpus,
        selection: Selection,
        max_tokens: int | None,
        val_fraction: float,
        tokenizer: str,
        train_like: bool,
        workers: int,
        val_count: int | None = None,
    ) -> None:
        maker = TokenizerMaker(tokenizer, train_like, Customization())
        surveyor = Surveyor(corpus, selection, val_fraction, val_count, maker.choice.kind == "chars")
        self._preparer = Preparer(maker, surveyor, Workers(workers), max_tokens)

    survey = cached_property(lambda self: self._preparer.run_survey())
    tokenizer = cached_property(lambda self: self._preparer.maker.ready or self._preparer.make_tokenizer(self.survey))


def survey_corpus(
    corpus: Corpus, selection: Selection, val_fraction: float, val_count: int | None, with_alphabet: bool
) -> Survey:
    return Surveyor(corpus, selection, val_fraction, val_count, with_alphabet).survey()


class Reading:
    """The documents that the selection keeps. What it has left out is known once they have been asked for."""

    def __init__(self, corpus: Corpus, selection: Selection, on_read: Callable[[int], object] | None = None) -> None:
        self._surveyor, self._on_read = Surveyor(corpus, selection, 0), on_read
        self.left_out: Counter[str] = Counter()
        self.bad_records: list[str] = []
        self.budget_reached = False

    @property
    def digest(self) -> str:
        return self._surveyor.decide().digest

    def __iter__(self) -> Iterator[Measured]:
        survey = self._surveyor.summary()
        self.left_out, self.bad_records = Counter(survey.left_out), survey.bad_records
        self.budget_reached = survey.budget_reached
        if self._on_read:
            self._on_read(survey.corpus.size)
        return survey.kept.measured()


@contextmanager
def executor(workers: int, scheduler: str | None) -> Iterator[EncodeAll]:
    with cluster_at(scheduler) if scheduler else nullcontext(Workers(workers)) as where:

        def encode_all(encoder: Encoder, batches: Iterable[Batch]) -> Iterator[Encoded]:
            with where.pool(encoder, where.count) as pool:
                yield from pool.map(Encoder.encode, batches)

        yield encode_all


def text_records(source: Source, options: ReadOptions) -> Iterator[Any]:
    return (record for _, record in text_records_with_lines(source, options))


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
        self._journal.write(self._out)
        first = list(islice(rest := iter(batches), 1))
        with_flags = any(batch.flags is not None for batch in first)
        layout = RowLayout.of(self._journal.settings, self._seq_len, self._info, "dialogue", with_flags)
        return write_batches(chain(first, rest), self._out, self._journal, layout)


def write_shard(rows: Rows, folder: Path) -> Entry:
    data, entry = encode_shard(rows, "shard.00000.mds")
    (Store(str(folder)) / "shard.00000.mds").write(data)
    (Store(str(folder)) / "index.json").write(json.dumps({"shards": [entry], "version": 2}, sort_keys=True).encode())
    return entry


def shard_writer() -> AbstractContextManager[WriteShard]:
    return nullcontext(write_shard)


def store_shard(out: Store, journal: Journal, write_shard: WriteShard, split: str, rows: Rows, tally: Tally) -> None:
    add_shard(PackedShard(split, rows, tally), out, journal)
    journal.write(out)


def write_labelled(
    documents: Any, labels: list[str], tokenizer: Any, seq_len: int, out: Store, journal: Journal, write_shard: Any
) -> dict[str, Any]:
    return write_shards(pack_labelled(documents, labels, tokenizer, seq_len), out, journal, seq_len)
