"""The order within one stream: pass after pass over its sequences, of which any part can be computed by itself.

A row is cut into `pieces` sequences, and a sequence's number is `row * pieces + piece`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from composer_lm.data.epoch_order import EpochOrder, Shuffling

# These are part of the order: with another value, a saved run would read other rows.
GROUP = 1 << 19  # the sequences that a lazy walk shuffles at a time, unless its shuffle blocks hold more
WHOLE_DATASET = 1 << 21  # up to this size, a dataset without streams is shuffled whole, as StreamingDataset does it


class Walk(ABC):
    """Each pass takes `length` sequences, and none of them twice."""

    length: int

    def take(self, start: int, stop: int) -> np.ndarray:
        """The sequences at these places, which are counted through all the passes."""
        parts = [np.empty(0, np.int64)]
        while start < stop:
            number, first = divmod(start, self.length)
            parts.append(self._part_of_pass(number, first, min(self.length, first + stop - start)))
            start += len(parts[-1])
        return np.concatenate(parts)

    @abstractmethod
    def _part_of_pass(self, number: int, start: int, stop: int) -> np.ndarray: ...


class WholeWalk(Walk):
    """Each pass is an epoch of StreamingDataset's, without its last `left_out` sequences."""

    def __init__(self, order: EpochOrder, pieces: int, left_out: int = 0) -> None:
        self.length = sum(order.stream_rows()) * pieces - left_out
        self._epoch = lru_cache(2)(lambda number: _compact(order.epoch(number, pieces)))

    def _part_of_pass(self, number: int, start: int, stop: int) -> np.ndarray:
        return self._epoch(number)[start:stop].astype(np.int64)


class LazyWalk(Walk):
    """Its time and memory do not depend on the stream's size.

    As in StreamingDataset, the shards are dealt to the canonical nodes once, each node takes its own in a new order
    in each pass, and the nodes take turns. But the named shuffle mixes only one group of a node's sequences at a time.
    """

    def __init__(self, shard_rows: Sequence[int], pieces: int, shuffling: Shuffling, left_out: int = 0) -> None:
        sizes = np.array(shard_rows, np.int64) * pieces
        count = int(sizes.sum())
        self.length, self.shuffling = count - left_out, shuffling
        self.nodes = min(shuffling.num_canonical_nodes, count)
        self.group_size = max(shuffling.shuffle_block_size, GROUP // self.nodes)
        self._bounds = np.arange(self.nodes + 1) * count // self.nodes
        spans = np.stack([sizes.cumsum() - sizes, sizes], axis=1)
        self._spans = np.random.default_rng(shuffling.shuffle_seed).permutation(spans)
        self._group = lru_cache(2 * self.nodes)(self._shuffled_group)  # the one in use, and the one being downloaded

    def _part_of_pass(self, number: int, start: int, stop: int) -> np.ndarray:
        turns, nodes = np.divmod(np.arange(start, stop), self.nodes)
        lengths = np.diff(self._bounds)
        is_extra = turns == lengths.min()  # only the nodes that have a sequence more take part in the last turn
        nodes[is_extra] = np.flatnonzero(lengths > lengths.min())[nodes[is_extra]]
        if not self.shuffling.shuffle:
            return self._bounds[nodes] + turns
        groups, places = np.divmod(turns, self.group_size)
        keys, numbers = groups * self.nodes + nodes, np.empty(stop - start, np.int64)
        for key in np.unique(keys).tolist():
            firsts, sizes, shuffled = self._group(number, *divmod(key, self.nodes))
            chosen, ends = shuffled[places[keys == key]].astype(np.int64), sizes.cumsum()
            spans = np.searchsorted(ends, chosen, "right")
            numbers[keys == key] = firsts[spans] + chosen - (ends - sizes)[spans]
        return numbers

    def _shuffled_group(self, number: int, group: int, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first sequence and the size of each of its spans, and a permutation of all that they hold."""
        seed = self.shuffling.shuffle_seed
        own = _cut(self._spans, *self._bounds[node : node + 2])
        own = np.random.default_rng([seed, number, node]).permutation(own)
        firsts, sizes = _cut(own, group * self.group_size, (group + 1) * self.group_size).T
        group_seed = int(np.random.SeedSequence([seed, number, node, group]).generate_state(1)[0])
        return firsts, sizes, _compact(self.shuffling.permutation(sizes, 1, group_seed, 0))


def _cut(spans: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The parts of spans, each a first sequence and a size, that lie between two places when they are joined."""
    firsts, sizes = spans.T
    ends = sizes.cumsum()
    before, after = (start - (ends - sizes)).clip(0), (ends - stop).clip(0)
    return np.stack([firsts + before, sizes - before - after], axis=1)[sizes > before + after]


def _compact(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(int(numbers.max())))
