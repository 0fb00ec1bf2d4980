"""Which stream each row of a mixture comes from, so that every stream is near its share at every point.

Row j of a stream with the share p is due at the time (j + ½) / p, and rows are taken in order of time. Of k streams,
none is then ever more than (k - 1) / 2 rows off its share. The arithmetic is exact, at any position.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

Shares = tuple[Fraction, ...]  # for each stream; they add up to 1


def shares_of(weights: Sequence[float | Fraction]) -> Shares:
    """A weight counts as it was written, so that 0.1 and 0.3 give the same shares as 1 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    return tuple(weight / sum(exact) for weight in exact)


class Interleaving:
    """`owed` is how many rows each stream is behind at the start. Of two rows that are due together, that of the
    stream with the lower `priority` comes first.
    """

    def __init__(self, shares: Shares, owed: Sequence[Fraction], priority: Sequence[str]) -> None:
        self.shares = shares
        self.active = sorted((n for n, share in enumerate(shares) if share), key=priority.__getitem__)
        mean = sum(owed[n] for n in self.active) / Fraction(len(self.active))
        self._delay = {n: Fraction(1, 2) + mean - owed[n] for n in self.active}
        self.counts = lru_cache(4)(self._counts)

    def streams(self, start: int, stop: int) -> np.ndarray:
        """The stream of each row between two positions."""
        before, after = self.counts(start), self.counts(stop)
        streams = np.repeat(self.active, [after[n] - before[n] for n in self.active])
        times = [(np.arange(before[n], after[n]) + float(self._delay[n])) / float(self.shares[n]) for n in self.active]
        return streams[np.concatenate(times).argsort(kind="stable")]

    def _counts(self, rows: int) -> tuple[int, ...]:
        """How many of the first `rows` rows each stream gives."""
        if len(self.active) == 1:
            return tuple(rows if share else 0 for share in self.shares)
        earlier = 0
        while sum(counts := self._due_by(rows - earlier)) > rows:
            earlier = 2 * earlier + 1
        waiting = [((counts[n] + self._delay[n]) / self.shares[n], turn, n) for turn, n in enumerate(self.active)]
        heapq.heapify(waiting)
        for _ in range(rows - sum(counts)):
            time, turn, stream = waiting[0]
            counts[stream] += 1
            heapq.heapreplace(waiting, (time + 1 / self.shares[stream], turn, stream))
        return tuple(counts)

    def _due_by(self, time: int) -> list[int]:
        shares = enumerate(self.shares)
        return [max(0, math.floor(time * share - self._delay[n]) + 1) if share else 0 for n, share in shares]
