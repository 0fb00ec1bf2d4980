"""Downloading a node's shards before its ranks need them."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

import numpy as np

from composer_lm.data.order import DataOrder
from composer_lm.data.shards import Shards
from composer_lm.distributed.world import World
from data_tools.common.errors import Failure

DOWNLOADS = 8  # at the same time
# It looks ahead by the smaller of these, or by `predownload` batches if that is further.
AHEAD_ROWS = 1 << 18
AHEAD_BYTES = 1 << 30


class Prefetcher:
    """Keeps the shards that are needed soonest in the cache, as many as fit there.

    Its threads end when they have nothing to do. They are daemons, as the store may never answer.
    """

    def __init__(self, shards: Shards, pieces: int, world: World, predownload: int) -> None:
        self.shards, self.pieces, self.world, self.predownload = shards, pieces, world, predownload
        row_bytes = shards.sizes.sum() / shards.num_samples
        self.ahead = min(AHEAD_ROWS, int(AHEAD_BYTES / row_bytes)) * pieces
        self._waiting: deque[int] = deque()
        self._planner = Thread()
        self._downloaders: list[Thread] = []
        self._planned: tuple[DataOrder | None, range] = None, range(0)  # the order, and the steps that are covered
        self._is_closed = False

    def look_ahead(self, order: DataOrder, step: int, last_step: int) -> None:
        """`step` is about to be read. This returns at once."""
        is_planned = self._planned[0] is order and step in self._planned[1]
        if not (is_planned or self._planner.is_alive() or step > last_step):
            self._is_closed = False
            self._planner = _started(lambda: self._plan(order, step, last_step))

    def close(self) -> None:
        self._is_closed, self._planned, deadline = True, (None, range(0)), time.monotonic() + 1
        for thread in (self._planner, *self._downloaders):
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def _plan(self, order: DataOrder, step: int, last_step: int) -> None:
        wanted, reach = self._soonest(order, step, last_step)
        self._planned = order, range(step, last_step + 1 if reach > last_step else step + 1 + (reach - step) // 8)
        with suppress(OSError):
            self._waiting = deque(self.shards.make_room_for(wanted))
        self._downloaders = [thread for thread in self._downloaders if thread.is_alive()]
        for _ in range(min(len(self._waiting), DOWNLOADS - len(self._downloaders))):
            self._downloaders.append(_started(self._download))

    def _soonest(self, order: DataOrder, step: int, last_step: int) -> tuple[list[int], int]:
        """The shards to hold, in the order of need, and the first step that they may not cover."""
        clock, room = order.clock, self.shards.cache_limit or np.inf
        ahead = clock.steps_for(clock.rows(step) + min(self.ahead, clock.rows_per_epoch))
        end = min(max(ahead, step + self.predownload), last_step) + 1
        wanted: dict[int, None] = {}
        first = step
        while first < end:  # in growing parts, as a small cache is soon full
            stop = min(end, 2 * first - step + self.predownload)
            shards, steps = self._reads(order, first, stop)
            for place in np.sort(np.unique(shards, return_index=True)[1]):
                if (shard := int(shards[place])) not in wanted and self.shards.is_cached[shard]:
                    if (room := room - self.shards.sizes[shard]) < 0:
                        return list(wanted), int(steps[place])
                    wanted[shard] = None
            first = stop
        return list(wanted), end

    def _reads(self, order: DataOrder, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the step of each row that this node reads in some steps."""
        bounds = np.array([order.clock.rows(step) for step in range(first - 1, stop)])
        numbers, batches = order.take(int(bounds[0]), int(bounds[-1])), np.repeat(range(stop - first), np.diff(bounds))
        is_ours = (np.arange(bounds[0], bounds[-1]) - bounds[batches]) % self.world.nodes == self.world.node
        return self.shards.spanner.of(numbers[is_ours] // self.pieces), first + batches[is_ours]

    def _download(self) -> None:
        while not self._is_closed:
            try:
                shard = self._waiting.popleft()
            except IndexError:
                return
            with suppress(Failure, OSError):  # reading the row will meet the same failure, and report it
                self.shards.prepare_shard(shard, blocking=False)


def _started(work: Callable[[], None]) -> Thread:
    thread = Thread(target=work, name="prefetcher", daemon=True)
    thread.start()
    return thread
