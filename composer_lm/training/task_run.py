"""What a run offers to a task that does more than compute a loss."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from composer import Callback, Logger, State
from tqdm import tqdm

from composer_lm.compat import precision_context
from composer_lm.data.collation import Batch
from composer_lm.data.mixture import Mixture
from composer_lm.data.order import DataOrder, rank_share
from composer_lm.distributed.devices import torch_device
from composer_lm.recipe.loaders import Loader
from composer_lm.tasks.task import Run, Task
from composer_lm.training.dataloaders import counted_microbatches, sequences_of
from composer_lm.training.job import Job
from data_tools.common.errors import Failure

log = logging.getLogger(__name__)

_SORTED_TOGETHER = 32  # microbatches


class TaskRun(Callback, Run):
    """Calls the task's `begin_run` and `prepare_batch`, and logs its tallies. `leave_if_asked` is a collective."""

    def __init__(self, job: Job, task: Task, order: DataOrder, leave_if_asked: Callable[[], None]) -> None:
        self.job, self.task, self.order, self.leave_if_asked = job, task, order, leave_if_asked
        self.seed, self.last_step = job.recipe.seed, job.last_step
        self._loaders: list[tuple[Loader, Mixture]] = [(job.recipe.train_loader, job.train), *job.evals]
        self._loaders += [job.test] if job.test else []
        self.data = [data for _, data in self._loaders]

    def after_load(self, state: State, logger: Logger) -> None:
        self.state, self.logger, self.optimizer = state, logger, state.optimizers[0]
        self.device = torch_device(state.device.name)

    @property
    def step(self) -> int:
        return self.state.timestamp.batch.value

    def begin(self) -> None:
        with self._computing():
            self.task.begin_run(self)

    def prepare(self, batch: Batch) -> Batch:
        with self._computing():
            return self.task.prepare_batch(batch, self)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with precision_context(self.state.precision, self.state.device.name), torch.no_grad():
            yield

    def microbatches(self, batch: Batch) -> Iterator[Batch]:
        for part in counted_microbatches(batch, self.state.device_train_microbatch_size):
            yield {name: part[name].to(self.device) for name in batch}

    def read(self, data: Mixture, purpose: str) -> Iterator[Batch]:
        job, world = self.job, self.job.data_parallel
        sequences = sequences_of(job, next(loader for loader, its in self._loaders if its is data), data)
        numbers = np.arange(sum(source.rows for source in data.sources) * sequences.pieces)
        if job.trial_batches and data is job.train:
            numbers = np.concatenate([self.order.batch(step + 1) for step in range(job.last_step)])
        log.info(f"{purpose}: {len(numbers):,} rows of {', '.join(str(source.origin) for source in data.sources)}")
        parts = math.ceil(len(numbers) / (_SORTED_TOGETHER * self.state.device_train_microbatch_size * world.size))
        for some in tqdm(np.array_split(numbers, parts), leave=False, disable=True if world.rank else None):
            if isinstance(batch := sequences[rank_share(some, len(some), world)], Failure):
                raise batch
            for part in self.microbatches(batch):
                self.leave_if_asked()
                yield part

    def log_table(self, columns: list[str], rows: list[list[Any]], name: str) -> None:
        self.logger.log_table(columns, rows, name)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.task.tallies = {}  # here, as a step that runs out of memory begins again

    def batch_end(self, state: State, logger: Logger) -> None:
        if tallies := self.task.tallies:
            names = sorted(tallies)
            sums = np.sum(self.task.ranks.each(torch.stack([tallies[name] for name in names]).tolist), axis=0)
            logger.log_metrics({f"train/{name}": total / n for name, (total, n) in zip(names, sums, strict=True) if n})


class TaskState(Callback):
    """Puts a task's `saved_state` into the checkpoints."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def state_dict(self) -> dict[str, Any]:
        return self.task.saved_state or {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.saved_state = copy.deepcopy(state)  # its tensors are views of a file that will be removed
