"""StreamingDataset's order, computed a whole epoch at a time, which takes 70 bytes a row.

A small stream is shuffled like this, and so is all the data of a run that the first release began. The library's
shuffles and its sampling are imported only when they are needed, as it imports torch.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shuffling:
    """The names and the meanings are StreamingDataset's."""

    shuffle: bool = False
    shuffle_seed: int = 9176
    shuffle_algo: str = "py1e"
    shuffle_block_size: int = 1 << 18
    num_canonical_nodes: int = 1

    def permutation(self, sizes: np.ndarray, nodes: int, seed: int, epoch: int) -> np.ndarray:
        """The named shuffle of shards that have these sizes."""
        from streaming.base.shuffle import get_shuffle

        return get_shuffle(self.shuffle_algo, sizes, nodes, seed, epoch, self.shuffle_block_size)


@dataclass(frozen=True)
class EpochOrder:
    """Rows are numbered through the streams and their shards."""

    shard_rows: list[list[int]]  # for each stream, the number of rows in each of its shards
    weights: list[dict[str, float]]  # for each stream, its `proportion`, `repeat` or `choose`, or nothing
    epoch_size: int | None = None
    shuffling: Shuffling = Shuffling()

    def stream_rows(self) -> list[int]:
        """How many rows an epoch takes from each stream."""
        streams = list(zip(self.weights, map(sum, self.shard_rows), strict=True))
        if not self.epoch_size and "proportion" not in self.weights[0]:
            return [int(weight.get("choose", weight.get("repeat", 1) * size)) for weight, size in streams]
        total = self.epoch_size or sum(size for _, size in streams)
        shares = np.array([weight.get("proportion", size) for weight, size in streams], float)
        rows = (total * (shares / shares.sum())).astype(int)
        random = np.random.default_rng(self.shuffling.shuffle_seed)
        rounded_up = random.choice(len(rows), total - rows.sum(), replace=False)
        return (rows + np.isin(np.arange(len(rows)), rounded_up)).tolist()

    def epoch(self, epoch: int, pieces: int = 1) -> np.ndarray:
        """Every sequence of an epoch, as `row * pieces + piece`, where each row is cut into `pieces` sequences."""
        runs = self._runs(epoch)
        rows = np.concatenate(runs)
        count = len(rows) * pieces
        nodes = min(self.shuffling.num_canonical_nodes, count)
        # Each canonical node has one stretch of the epoch, and the nodes take turns.
        bounds = np.arange(nodes + 1) * count // nodes
        turns = bounds[:-1] + np.arange(-(-count // nodes))[:, None]
        order = turns[turns < bounds[1:]]
        if self.shuffling.shuffle:
            sizes = np.array(list(map(len, runs))) * pieces
            order = self.shuffling.permutation(sizes, nodes, self.shuffling.shuffle_seed, epoch)[order]
        return rows[order // pieces] * pieces + order % pieces

    def _runs(self, epoch: int) -> list[np.ndarray]:
        """The epoch's rows before any shuffle: each shard as often as it fits, and then a random part of it."""
        seed, is_shuffled = self.shuffling.shuffle_seed, self.shuffling.shuffle
        random, first, runs = np.random.default_rng(seed + epoch), 0, []
        for sizes, wanted in zip(self.shard_rows, self.stream_rows(), strict=True):
            by_shard = sizes
            if wanted != sum(sizes):
                from streaming.base.sampling import get_sampling

                by_shard = get_sampling(np.array(sizes), wanted, 1, seed, epoch, is_shuffled)
            for size, taken in zip(sizes, by_shard, strict=True):
                runs += [np.arange(first, first + size)] * (taken // size)
                if taken % size:
                    runs.append(first + np.sort(random.choice(size, taken % size, replace=False)))
                first += size
        return runs
