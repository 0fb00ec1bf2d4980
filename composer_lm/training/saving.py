"""When a job saves a checkpoint, and what that holds beside Composer's state."""

import logging
import math
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from composer import Callback, Logger, State

from composer_lm.callbacks.divergence import WeightsNotFinite
from composer_lm.checkpoints.attempt import Attempt, Superseded
from composer_lm.checkpoints.history import PART_BYTES, History
from composer_lm.checkpoints.manager import CheckpointManager
from composer_lm.checkpoints.record import Record
from composer_lm.checkpoints.run_folder import FILES, RECIPE, SUMMARY
from composer_lm.checkpoints.store import Checkpoint
from composer_lm.loggers.recorder import Recorder
from composer_lm.models.network import Trainable
from composer_lm.models.pretrained import ARCHITECTURE
from composer_lm.recipe.durations import Every
from composer_lm.training.job import Job
from composer_lm.training.run_order import RunOrder
from data_tools.common.errors import Failure
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


class Checkpointer(Callback):
    """Saves at an interval, at the end, and at each step that retention would keep for good."""

    def __init__(
        self,
        job: Job,
        checkpoints: CheckpointManager,
        recorder: Recorder,
        network: Trainable,
        kept_step: int | None,
        order: RunOrder | None = None,
    ) -> None:
        recipe = job.recipe
        self.job, self.checkpoints, self.recorder, self.network = job, checkpoints, recorder, network
        self.order = order or RunOrder.fresh(job)
        self.every = Every(recipe.save_interval, job.clock)
        self.milestones = Every(recipe.save_milestone_interval, job.clock, also=kept_step)
        self.publisher = checkpoints  # the name under which the first release offered `wait` and `check`
        self.saves_next_step = False
        self.history = History(job.folder.path)
        self.copied_bytes = 0  # how long the history was when it was last copied to object storage
        checkpoints.on_complete = self._on_complete
        if not self.milestones.seconds:
            checkpoints.retention = replace(checkpoints.retention, is_milestone=self.milestones.is_due)

    def fit_start(self, state: State, logger: Logger) -> None:
        if self.job.world.rank == 0:
            _ = self._unchanging_files  # now, so that the first save does not stall for them

    def batch_end(self, state: State, logger: Logger) -> None:
        self.checkpoints.prune()  # only now, when the newest checkpoint's weights have given a finite loss

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self.checkpoints.check()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.checkpoints.check()  # before the step is logged, in a run folder that a newer attempt may be using
        is_due = self.every.is_due(state.timestamp.batch.value)
        if self.every.seconds:
            (is_due,) = self.checkpoints.ranks.any(is_due)  # the ranks' clocks differ
        record = self._record(state, False)
        is_kept = record.milestone or record.step in record.best_steps
        if is_due or is_kept or self.saves_next_step or state.timestamp >= state.max_duration:
            self.save(state)

    def save(self, state: State, before_eval: bool = False) -> None:
        record, newest = self._record(state, before_eval), self.checkpoints.newest
        if not (newest and newest.name == record.name):
            self._before_save(state, record)
            diverged = WeightsNotFinite("Some weights are not finite", record.step)
            self.checkpoints.save(state, record, self._attach, diverged)
            self.every.restart()
            self.saves_next_step = False

    def finish(self, is_interrupted: bool) -> None:
        """Wait until every checkpoint is complete, and retention has been applied."""
        self.checkpoints.prune(keep_previous=is_interrupted)
        self.checkpoints.wait()

    def restore_history(self, checkpoint: Checkpoint) -> None:
        """Put the metrics and the tables back to where one of this run's checkpoints left them."""
        self.copied_bytes = 0  # so that the next save replaces the store's copy, which may hold the undone steps
        if self.job.world.rank == 0:
            stored = self.job.folder.restore_history(checkpoint.path, checkpoint.shared)
            self.history = History(self.job.folder.path, stored if self.checkpoints.can_share_with(checkpoint) else {})

    def _record(self, state: State, before_eval: bool) -> Record:
        step = state.timestamp.batch.value
        return Record(
            step=step,
            tokenizer=self.job.train.first.manifest.tokenizer.fingerprint,
            data=self.job.train.fingerprint,
            best_steps=self.recorder.best.kept,
            milestone=self.milestones.is_due(step),
            before_eval=before_eval,
            stopped_early=state.max_duration.value < self.job.last_step,
            order=self.order.saved(),
            muon_has_stacks=getattr(state.optimizers[0], "stacked_matrices", False),
        )

    def _before_save(self, state: State, record: Record) -> None:
        if not record.before_eval:
            self.recorder.flush(state)

    def _attach(self, folder: Path) -> list[str]:
        """Add the files that make a checkpoint usable on an empty machine."""
        for name, content in self._unchanging_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [*self._unchanging_files, *self.history.attach(folder, self.recorder.summary["step"])]

    @cached_property
    def _unchanging_files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as scratch:
            self.job.tokenizer.save_pretrained(Path(scratch, "tokenizer"))
            self.network.save_architecture(Path(scratch, ARCHITECTURE))
            files = {name: Path(scratch, name).read_bytes() for name in Store(scratch).files()}
        return {RECIPE: (self.job.folder.path / RECIPE).read_bytes(), **files, **self.job.code}

    def _on_complete(self, record: Record) -> None:
        job, attempt = self.job, self.checkpoints.attempt
        if job.world.rank == 0:
            attempt.check()
        self.recorder.saved(record, attempt.store / record.name)
        if attempt.store.is_remote and job.world.rank == 0:
            if with_history := self.is_history_due():
                self.recorder.write_report()
            copy_run_folder(job, attempt=attempt, with_history=with_history)

    def is_history_due(self) -> bool:
        """A long history is copied each time that it passes a power of 1.25, so that the cost of a save stays level."""
        earlier, self.copied_bytes = self.copied_bytes, self.history.size()
        marks = {math.floor(math.log(max(size, 1), 1.25)) for size in (earlier, self.copied_bytes)}
        return self.copied_bytes <= PART_BYTES or len(marks) > 1


def copy_run_folder(job: Job, is_last: bool = False, attempt: Attempt | None = None, with_history: bool = True) -> None:
    """Put the run's files beside its checkpoints in object storage, so that they outlive the machine.

    Only a finished run's copy is worth waiting out an outage for: any other is made again.
    """
    store = Store(job.recipe.save_folder or "")
    if not store.is_remote or job.world.rank:
        return
    try:
        job.folder.copy_to(store.patient() if is_last else store, attempt, FILES if with_history else (RECIPE, SUMMARY))
    except Failure as failure:
        if is_last or isinstance(failure, Superseded):
            raise
        log.warning(f"The metrics and the summary in {store} are behind those in {job.folder.path}. {failure}")
