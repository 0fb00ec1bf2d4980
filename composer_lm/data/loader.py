"""This rank's share of each global batch.

A batch is a function of the step alone. So there is no loader state to save, and any number of ranks and workers,
after any number of restarts, see the same global batches.
"""

import math
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from composer_lm import compat
from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.order import DataOrder, rank_share
from composer_lm.data.prefetch import Prefetcher
from composer_lm.distributed.signals import held_back, leave_signals_to_the_rank
from composer_lm.distributed.world import World
from composer_lm.recipe.durations import Clock
from data_tools.common.errors import Failure


class BatchLoader:
    """Iterating gives the rest of an epoch, from the batch that `position` gives."""

    def __init__(
        self,
        sequences: Sequences,
        global_batch_size: int,
        world: World,
        *,
        drop_last: bool = False,
        num_workers: int = 0,
        predownload: int = 8,
        pin_memory: bool = False,
        max_rows: int | None = None,
        order: DataOrder | None = None,
    ) -> None:
        """With an `order`, its clock gives the batches and the epochs, and `global_batch_size` is the largest."""
        shards, pieces = sequences.shards, sequences.pieces
        self.sequences = sequences
        self.rows = min(len(sequences), max_rows or len(sequences))
        self.global_batch_size = global_batch_size
        self.world = world
        clock = Clock(global_batch_size, sequences.seq_len, self.rows - drop_last * (self.rows % global_batch_size))
        self.order = order or shards.mixture.order(shards.shuffling, pieces, clock)
        self.position: Callable[[], tuple[int, int]] = lambda: (0, 0)  # the epoch, and its batches already done
        # Called before each batch that `may_be_late`, with a function that waits a moment and says if it has come.
        self.wait: Callable[[Callable[[], bool]], None] | None = None
        downloads = predownload and shards.caches and world.local_rank == 0
        self._prefetcher = Prefetcher(shards, pieces, world, predownload) if downloads else None
        self._loader = DataLoader(
            sequences,
            sampler=_Shares(self._shares),
            batch_size=None,
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            multiprocessing_context="fork" if num_workers else None,
            worker_init_fn=leave_signals_to_the_rank,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        )

    @property
    def batch_size(self) -> int:
        return math.ceil(self.global_batch_size / self.world.size)

    @property
    def may_be_late(self) -> bool:
        """Whether a batch may have to wait for a download."""
        return bool(self.sequences.shards.caches)

    def __len__(self) -> int:
        """The batches of the present epoch."""
        clock = self.order.clock
        return len(clock.steps_of_epoch(self.position()[0])) if clock.rows_per_epoch else 0

    def __iter__(self) -> Iterator[Batch]:
        step = self._steps().start
        with held_back():
            batches = iter(self._loader)
        self.download_ahead(step)
        for batch in _awaited(batches, self.wait) if self.wait and self.may_be_late else batches:
            if isinstance(batch, Failure):
                raise batch
            self.download_ahead(step)  # the node's other ranks may still be reading this step's rows
            step += 1
            yield batch

    def download_ahead(self, step: int = 1) -> None:
        """Begin to download the shards of `step` and of those after it, in the background."""
        if self._prefetcher:
            self._prefetcher.look_ahead(self.order, step, self.order.clock.total_steps or self._steps().stop - 1)

    def shrink_batches(self, rows: int) -> None:
        """For an evaluation, which reads the same rows whatever its global batch size."""
        self.global_batch_size = min(rows, self.global_batch_size)
        self.order = replace(self.order, clock=replace(self.order.clock, batch_size=self.global_batch_size))

    def close(self) -> None:
        compat.stop_workers(self._loader)
        if self._prefetcher:
            self._prefetcher.close()

    def _steps(self) -> range:
        epoch, done = self.position()
        return self.order.clock.steps_of_epoch(epoch)[done:] if len(self) else range(1, 1)

    def _shares(self) -> Iterator[np.ndarray]:
        order = self.order
        for step in self._steps():
            yield rank_share(order.batch(step), order.clock.batch_size_at(step), self.world)


def _awaited(batches: Iterator[Any], wait: Callable[[Callable[[], bool]], None]) -> Iterator[Any]:
    """Read each batch on a thread, so that `wait` can give up on it. A daemon, as the store may never answer."""
    requests: SimpleQueue[Future[Any] | None] = SimpleQueue()

    def read() -> None:
        for request in iter(requests.get, None):
            try:
                request.set_result(next(batches, None))
            except BaseException as error:
                request.set_exception(error)

    def arrives_soon() -> bool:
        return bool(futures.wait([batch], timeout=0.2).done)

    Thread(target=read, name="reader", daemon=True).start()
    try:
        while True:
            batch: Future[Any] = Future()
            requests.put(batch)
            wait(arrives_soon)
            if batch.result() is None:
                return
            yield batch.result()
    finally:
        requests.put(None)


class _Shares:
    def __init__(self, iterate: Callable[[], Iterator[np.ndarray]]) -> None:
        self.iterate = iterate

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.iterate()
