"""This rank's share of each global batch.

A batch is a function of the step alone. So there is no loader state to save, and any number of ranks and workers,
after any number of restarts, see the same global batches.
"""

import math
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from composer_lm import compat
from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.order import FILLER, rank_share
from composer_lm.distributed.signals import held_back, leave_signals_to_the_rank
from composer_lm.distributed.world import World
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
    ) -> None:
        self.sequences = sequences
        self.rows = min(len(sequences), max_rows or len(sequences))
        self.global_batch_size = global_batch_size
        self.world = world
        self.drop_last = drop_last
        self.predownload = predownload if sequences.shards.caches else 0
        self.position: Callable[[], tuple[int, int]] = lambda: (0, 0)  # the epoch, and its batches already done
        # Called before each batch that `may_be_late`, with a function that waits a moment and says if it has come.
        self.wait: Callable[[Callable[[], bool]], None] | None = None
        self._downloader = Thread()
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
        batches = self.rows / self.global_batch_size
        return math.floor(batches) if self.drop_last else math.ceil(batches)

    def __iter__(self) -> Iterator[Batch]:
        with held_back():
            batches = iter(self._loader)
        for batch in _awaited(batches, self.wait) if self.wait and self.may_be_late else batches:
            if isinstance(batch, Failure):
                raise batch
            yield batch

    def close(self) -> None:
        compat.stop_workers(self._loader)

    def _shares(self) -> Iterator[np.ndarray]:
        epoch, done = self.position()
        order = self.sequences.shards.epoch_order(epoch, self.sequences.pieces)[: self.rows]
        share = partial(rank_share, order, self.global_batch_size, self.world)
        for batch in range(done, len(self)):
            if self.predownload and not self._downloader.is_alive():
                ahead = np.concatenate([share(batch + n) for n in range(self.predownload + 1)])
                self._downloader = Thread(target=self._prefetch, args=(ahead[ahead != FILLER],), daemon=True)
                self._downloader.start()
            yield share(batch)

    def _prefetch(self, numbers: np.ndarray) -> None:
        with suppress(Failure, OSError):  # reading the row will meet the same failure, and report it
            self.sequences.shards.prefetch(numbers // self.sequences.pieces)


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
