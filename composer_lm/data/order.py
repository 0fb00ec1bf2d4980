"""Which rows each step gets: a function of the recipe, the shards' sizes and the step. It reads no file.

A position is the number of rows that have been trained on. `Clock` turns steps into positions, an `Interleaving` says
which stream gives the row at each, and that stream's `Walk` says which row it is.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from composer_lm.data.interleaving import Interleaving, Shares
from composer_lm.data.walk import Walk
from composer_lm.distributed.world import World
from composer_lm.recipe.durations import Clock

FILLER = -1  # stands for a row that is never scored or counted, and only keeps the ranks in step


@dataclass(frozen=True)
class StreamOrder:
    walk: Walk
    first: int = 0  # the number of its first sequence, among those of all the streams
    fingerprint: str = ""  # settles ties, so that the order does not depend on how the streams are named or listed


class Mix(NamedTuple):
    """The streams' shares after a step."""

    after_step: int
    shares: Shares


@dataclass(frozen=True)
class Skip:
    """At `position`, each stream passes over as many `rows` as the steps `first` to `last` would have taken from it."""

    first: int
    last: int
    position: int
    rows: tuple[int, ...]
    spike_step: int | None = None  # if a rewind made it, the step of the spike


@dataclass(frozen=True)
class _Stretch:
    """The order from `start` until the next change of shares, or the next skip."""

    start: int
    interleaving: Interleaving
    offset: int  # the position of `start` in the interleaving
    trained: tuple[int, ...]  # each stream's rows before `start`
    skipped: tuple[int, ...]
    due: tuple[Fraction, ...]  # each stream's exact share of the rows before `start`

    def trained_at(self, position: int) -> tuple[int, ...]:
        before, after = map(self.interleaving.counts, (self.offset, self.offset + position - self.start))
        return tuple(done + b - a for done, a, b in zip(self.trained, before, after, strict=True))

    def from_position(self, position: int) -> "_Stretch":
        rows = position - self.start
        due = tuple(due + share * rows for due, share in zip(self.due, self.interleaving.shares, strict=True))
        return replace(self, start=position, offset=self.offset + rows, trained=self.trained_at(position), due=due)


@dataclass(frozen=True)
class DataOrder:
    streams: Sequence[StreamOrder]
    mixes: Sequence[Mix]  # the first holds from the start
    clock: Clock
    skips: tuple[Skip, ...] = ()

    def batch(self, step: int) -> np.ndarray:
        """The sequences of a step, counted from 1."""
        return self.take(self.clock.rows(step - 1), self.clock.rows(step))

    def take(self, start: int, stop: int) -> np.ndarray:
        """The sequences between two positions, numbered through the streams."""
        cuts = [start, *(stretch.start for stretch in self._stretches if start < stretch.start < stop), stop]
        return np.concatenate([self._take_in_stretch(*part) for part in pairwise(cuts)])

    def trained(self, step: int) -> tuple[int, ...]:
        """How many rows of each stream the first `step` steps train on."""
        return self._stretch_at(position := self.clock.rows(step)).trained_at(position)

    def passes(self, step: int) -> list[float]:
        """How far those steps go through each stream, with the rows that they pass over."""
        skipped = self._stretch_at(self.clock.rows(step) - 1).skipped if step else [0] * len(self.streams)
        places = zip(self.streams, self.trained(step), skipped, strict=True)
        return [(trained + passed) / stream.walk.length for stream, trained, passed in places]

    def skipping(self, first: int, last: int, spike_step: int | None = None) -> "DataOrder":
        """The order in which step `first` continues with the rows that come after step `last` in this one.

        Any later skip moves forward, so that it still passes over the same rows.
        """
        start, stop = self.clock.rows(first - 1), self.clock.rows(last)
        rows = tuple(b - a for a, b in zip(self.trained(first - 1), self.trained(last), strict=True))
        moved = (
            replace(skip, position=max(start, skip.position - (stop - start))) if skip.position > start else skip
            for skip in self.skips
        )
        return replace(self, skips=(*moved, Skip(first, last, start, rows, spike_step)))

    @property
    def rewinds(self) -> list[Skip]:
        return [skip for skip in self.skips if skip.spike_step is not None]

    def _take_in_stretch(self, start: int, stop: int) -> np.ndarray:
        stretch = self._stretch_at(start)
        offset = stretch.offset + start - stretch.start
        sources = stretch.interleaving.streams(offset, offset + stop - start)
        numbers, before, after = np.empty(stop - start, np.int64), stretch.trained_at(start), stretch.trained_at(stop)
        for n in stretch.interleaving.active:
            stream, skipped = self.streams[n], stretch.skipped[n]
            numbers[sources == n] = stream.first + stream.walk.take(before[n] + skipped, after[n] + skipped)
        return numbers

    def _stretch_at(self, position: int) -> _Stretch:
        return self._stretches[bisect_right(self._stretches, position, key=lambda stretch: stretch.start) - 1]

    @cached_property
    def _stretches(self) -> list[_Stretch]:
        priority, none = [stream.fingerprint for stream in self.streams], (0,) * len(self.streams)
        nothing_due = tuple(map(Fraction, none))
        stretches = [_Stretch(0, Interleaving(self.mixes[0].shares, nothing_due, priority), 0, none, none, nothing_due)]
        events: list[tuple[int, Mix | Skip]] = [(self.clock.rows(mix.after_step), mix) for mix in self.mixes[1:]]
        events += [(skip.position, skip) for skip in self.skips]
        for position, event in sorted(events, key=lambda pair: pair[0]):
            now = stretches[-1].from_position(position)
            if isinstance(event, Skip):
                skipped = tuple(a + b for a, b in zip(now.skipped, event.rows, strict=True))
                stretches.append(replace(now, offset=now.offset + sum(event.rows), skipped=skipped))
            else:
                owed = [due - trained for due, trained in zip(now.due, now.trained, strict=True)]
                stretches.append(replace(now, interleaving=Interleaving(event.shares, owed, priority), offset=0))
        return stretches


def rank_share(batch: np.ndarray, batch_size: int, world: World) -> np.ndarray:
    """A rank's sequences of a batch, padded with `FILLER` to the largest share of a full batch."""
    # As in StreamingDataset, rows are dealt to the nodes first, so that each node keeps to its own shards.
    numbers = batch[world.node + world.nodes * world.local_rank :: world.size]
    return np.concatenate([numbers, np.full(-(-batch_size // world.size) - len(numbers), FILLER)])
