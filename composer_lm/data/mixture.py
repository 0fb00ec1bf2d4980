"""The data of one loader: one set of shards, or several mixed by weight. No torch here."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from composer_lm.data.epoch_order import EpochOrder, Shuffling
from composer_lm.data.index import Spans
from composer_lm.data.interleaving import Shares, shares_of
from composer_lm.data.order import DataOrder, Mix, StreamOrder
from composer_lm.data.source import Source
from composer_lm.data.walk import GROUP, WHOLE_DATASET, LazyWalk, WholeWalk
from composer_lm.recipe.durations import Clock
from composer_lm.recipe.loaders import Dataset
from data_tools.common.errors import InputError
from data_tools.output.shards import read_tokens


class Passes(NamedTuple):
    """How a stream is shuffled in each pass. A run keeps this, whatever streams are added to it."""

    is_whole: bool  # shuffled as one, or else a group at a time
    left_out: int = 0  # the sequences that `drop_last` takes off the end of each


@dataclass(frozen=True)
class Mixture:
    sources: list[Source]
    weights: list[dict[str, float]]  # for each source, StreamingDataset's `proportion`, `repeat` or `choose`, or none
    epoch_size: int | None = None
    names: list[str] = field(default_factory=list)  # of the recipe's `streams`, if it has any

    @classmethod
    def of(cls, source: Source) -> "Mixture":
        return cls([source], [{}])

    @classmethod
    def find(cls, dataset: Dataset, tokenizer: Callable[[], Any] | None) -> "Mixture":
        streams, local, split = dataset.streams.values(), dataset.local, dataset.split
        places = [(s.local or local, s.remote, s.split or split) for s in streams] or [(local, dataset.remote, split)]
        sources = [
            Source.find(*place, tokenizer).cut_at(dataset.eos_token_id, dataset.bos_token_id) for place in places
        ]
        if not streams:
            return cls(sources, [{}], dataset.epoch_size)
        first = sources[0]
        for other in sources[1:]:
            other.check_tokenizer(first.manifest.tokenizer.fingerprint, f"the first stream's ({first.root}/tokenizer)")
            if other.manifest.labels != first.manifest.labels:
                raise InputError(f"{other.root} and {first.root} have different labels. Convert them together.")
            if other.manifest.labels:
                other.check_labels(first.manifest.labels, first.manifest.text_pairs)
            if other.manifest.seq_len != first.manifest.seq_len:
                raise InputError(
                    f"The rows of {other.root} hold {other.manifest.seq_len} tokens, and those of {first.root} "
                    f"{first.manifest.seq_len}. Convert the streams with the same --seq-len."
                )
        if len({source.folder.resolve() for source in sources}) < len(sources):
            raise InputError("Two streams name the same shards. Keep one, and give it a `repeat` or `proportion`.")
        return cls(sources, [stream.weight for stream in streams], dataset.epoch_size, list(dataset.streams))

    @property
    def first(self) -> Source:
        """The first source, which represents all, as they agree in tokenizer and row length."""
        return self.sources[0]

    @property
    def rows(self) -> int:
        """The number of rows in an epoch."""
        if self.epoch_size or any(weight.get("proportion") for weight in self.weights):
            return self.epoch_size or sum(s.rows for s, share in zip(self.sources, self.shares, strict=True) if share)
        return sum(self._chosen_rows)

    @property
    def proportions(self) -> list[Any]:
        """The streams' proportions as the recipe gives them, or else their shares of the rows."""
        given = [weight.get("proportion", 0) for weight in self.weights]
        return given if any(given) else list(shares_of(self._chosen_rows))

    @cached_property
    def shares(self) -> Shares:
        return shares_of(self.proportions)

    @property
    def label_counts(self) -> dict[str, float]:
        """The rows of each label in an epoch. Empty for shards of format 1, which do not count them."""
        counts: dict[str, float] = defaultdict(float)
        for source, share in zip(self.sources, self.shares, strict=True):
            split = source.manifest.splits.get(source.split)
            if not (split and split.label_counts):
                return {}
            for label, count in zip(source.manifest.labels, split.label_counts, strict=True):
                counts[label] += float(share * self.rows * count / source.rows)
        return counts

    @cached_property
    def spans(self) -> Spans:
        """Finds a row's stream."""
        return Spans([source.rows for source in self.sources])

    @property
    def _chosen_rows(self) -> list[int]:
        rows = (w.get("choose", w.get("repeat", 1) * s.rows) for w, s in zip(self.weights, self.sources, strict=True))
        return [0 if w.get("proportion") == 0 else int(n) for w, n in zip(self.weights, rows, strict=True)]

    def pieces_scored(self, seq_len: int) -> int:
        """How many sequences an evaluation cuts each row into. Unlike training, it takes rows shorter than that."""
        return self.first.pieces(min(seq_len, self.first.manifest.seq_len))

    def passes(self, pieces: int, epoch_length: int) -> list[Passes]:
        """Each stream's `Passes` in a new run, whose epochs take `epoch_length` sequences."""
        if len(self.sources) == 1 and not (self.names or self.epoch_size or self.weights[0]):
            return [Passes(self.rows * pieces <= WHOLE_DATASET, self.rows * pieces - epoch_length)]
        return [Passes(source.rows * pieces <= GROUP) for source in self.sources]

    def order(self, shuffling: Shuffling, pieces: int, clock: Clock, passes: list[Passes] | None = None) -> DataOrder:
        """The order without phases or skips. Each row is cut into `pieces` sequences."""
        streams = []
        for n, (is_whole, left_out) in enumerate(passes or self.passes(pieces, clock.rows_per_epoch)):
            rows = self.sources[n].entries.rows
            walk = (
                WholeWalk(EpochOrder([rows], [{}], None, shuffling), pieces, left_out)
                if is_whole
                else LazyWalk(rows, pieces, shuffling, left_out)
            )
            streams.append(StreamOrder(walk, int(self.spans.bounds[n]) * pieces, self.sources[n].fingerprint))
        return DataOrder(streams, [Mix(0, self.shares)], clock)

    def released_order(self, shuffling: Shuffling, pieces: int, clock: Clock) -> DataOrder:
        """The first release's order, which shuffled each epoch of all the streams as one, so it is one stream here."""
        epochs = EpochOrder([source.entries.rows for source in self.sources], self.weights, self.epoch_size, shuffling)
        walk = WholeWalk(epochs, pieces, self.rows * pieces - clock.rows_per_epoch)
        return DataOrder([StreamOrder(walk)], [Mix(0, shares_of([1]))], clock)

    def read_tokens(self) -> Iterator[Any]:
        """Every id of every source once, a shard at a time."""
        for source in self.sources:
            if not source.manifest.splits:
                raise InputError(f"{source.root} is another converter's. For this, convert the corpus with ours.")
            yield from (shard["tokens"] for shard in read_tokens(source.root, source.split, source.manifest))

    @property
    def fingerprint(self) -> str:
        parts = [source.fingerprint for source in self.sources], self.weights, self.epoch_size
        return xxhash.xxh64_hexdigest(repr(parts).encode())
