"""The run's record: one row of metrics a step, and its summary."""

import logging
import numbers
import time
from collections.abc import Sequence
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination
from torch import Tensor

from composer_lm.callbacks.monitor import BestSteps
from composer_lm.checkpoints.record import Record
from composer_lm.checkpoints.run_folder import METRICS, REPORT, TABLES, RunFolder
from composer_lm.distributed.wrappers import gathered
from composer_lm.loggers.tracker import Rows, Tracker
from composer_lm.report.page import write_report
from data_tools.common.errors import InputError
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

# What Composer logs at every step that the step number already gives.
_COUNTERS = ("time/batch", "time/epoch", "time/sample", "time/token", "trainer/")


class Recorder(LoggerDestination):
    """Composer's only destination. Every other logger listens to it, and so gets the names and steps of metrics.jsonl.

    Composer logs a step's loss under the step before, and its evaluation under the step itself. So metrics are gathered
    here without a step, and given theirs when it ends.
    """

    def __init__(self, folder: RunFolder | None, listeners: Sequence[LoggerDestination], best: BestSteps) -> None:
        self.folder = folder  # None on the ranks that write nothing
        self.listeners = listeners
        self.best = best
        self.trackers: list[Tracker] = []  # those that have begun
        self.notes: dict[str, Any] = {}  # entries of the summary that are made once, and travel with the checkpoints
        self.row: dict[str, Any] = {}
        self.tables: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {"status": "running", "step": 0, "tokens": 0, "resumed_from": []}
        self.summary |= {"metrics": {}, "best": None, "checkpoint": None}
        self._summary_written = 0.0

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if "loss/train/main" in metrics:  # then Composer's total includes the auxiliary losses
            metrics = {name.replace("loss/train/", "train/"): value for name, value in metrics.items()}
            metrics["train/loss"], _ = metrics.pop("train/main"), metrics.pop("train/total")
        for name, value in metrics.items():
            is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
            if is_number and not name.startswith(_COUNTERS):
                self.row["train/loss" if name == "loss/train/total" else name.removeprefix("metrics/")] = value

    def forget(self, name: str) -> None:
        """Take a metric out of this step's row."""
        self.row.pop(name, None)

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        for listener in self.listeners:
            listener.log_hyperparameters(hyperparameters)

    def log_table(self, columns: list[str], rows: Rows, name: str = "Table", step: int | None = None) -> None:
        self.tables.append({"name": name, "columns": columns, "rows": [list(map(_plain, row)) for row in rows]})

    def begin_tracking(self, recipe: dict[str, Any]) -> None:
        self.trackers = [listener for listener in self.listeners if isinstance(listener, Tracker) and self.folder]
        for tracker in self.trackers:
            self.update(**tracker.begin(without_secrets(recipe), self.summary["step"]))

    def saved(self, record: Record, folder: Store) -> None:
        self.update(checkpoint=record.name)
        for tracker in self.trackers:
            tracker.saved(record, folder)

    def rewound(self, state: State, **entries: Any) -> None:
        step = state.timestamp.batch.value
        self.update(step=step, tokens=state.timestamp.token.value, best=self.best.best, **entries)
        for tracker in self.trackers:
            tracker.rewound(step)

    def end(self, status: str) -> None:
        """Complete the run folder, and then end the trackers."""
        try:
            self.update(status=status)
            self.write_report()
        finally:
            while self.trackers:
                self.trackers.pop().end(self.summary)

    def withdraw(self) -> None:
        """End without writing, as a newer attempt may be using the run folder."""
        self.folder = None
        self.end("superseded")

    def write_report(self) -> None:
        try:
            if self.folder:
                write_report([self.folder.path], self.folder.claim(REPORT))
        except InputError as error:
            log.warning(f"There is no report. {error}")

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.flush(state)

    def flush(self, state: State) -> None:
        """Write what has been logged since the last flush, as the current step's."""
        row = {name: _plain(value) for name, value in self.row.items()}
        self.row = {}
        step = state.timestamp.batch.value
        self.summary |= {"step": step, "tokens": state.timestamp.token.value, "best": self.best.best}
        tables, self.tables = self.tables, []
        for table in tables:
            if self.folder:
                self.folder.append(TABLES, {"step": step, **table})
            for listener in self.listeners:
                listener.log_table(**table, step=step)
        if not row:
            return
        self.summary["metrics"] = self.summary["metrics"] | row  # a new dict, as the uploader's thread may be reading
        if self.folder:
            self.folder.append(METRICS, {"step": step, **row})
        for listener in self.listeners:
            listener.log_metrics(row, step)
        if time.monotonic() - self._summary_written > 5:
            self.update()

    def update(self, **entries: Any) -> None:
        """Change the summary, and write it."""
        self.summary |= self.notes | entries
        if "flops_per_token" in self.summary:
            self.summary["flops"] = self.summary["flops_per_token"] * self.summary["tokens"]
        self._summary_written = time.monotonic()
        if self.folder:
            self.folder.write_summary(self.summary)

    def state_dict(self) -> dict[str, Any]:
        """The saved row is empty, unless the step's evaluation is still to come."""
        row = {name: _plain(value) for name, value in self.row.items()}
        summary = {key: self.summary[key] for key in ("resumed_from", "metrics")}
        return {"row": row, "tables": self.tables, "notes": self.notes, "summary": summary}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.row, self.tables = state["row"], state["tables"]
        self.notes |= state["notes"]
        self.summary |= state["summary"]


def _plain(value: Any) -> Any:
    return gathered(value).item() if hasattr(value, "item") else value
