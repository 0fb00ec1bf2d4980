"""TensorBoard's event files."""

import itertools
import textwrap
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import PositiveInt

from composer_lm.checkpoints.record import Record
from composer_lm.loggers.tracker import START_PATIENCE, Rows, Tracker, Worker
from data_tools.common.errors import import_extra
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store, is_url


class TensorBoard(Tracker):
    """Write TensorBoard's event files. A resume hides the steps that it is about to repeat.

    Args:
        log_dir: the files go to `<log_dir>/<run_name>`. Default: `tensorboard` in the run folder.
        flush_interval: the steps between two flushes.
        rank_zero_only: only `true` is accepted, as rank 0 alone logs.
    """

    def __init__(
        self,
        run_dir: Path,
        log_dir: str | None = None,
        flush_interval: PositiveInt = 100,
        rank_zero_only: Literal[True] = True,
    ) -> None:
        import_extra("tensorboard", "tensorboard", "The tensorboard logger")
        self.run_dir, self.log_dir, self.flush_interval = run_dir, log_dir, flush_interval
        self.worker: Worker | None = None
        self.writer: Any = None
        self.step = 0

    def begin(self, recipe: dict[str, Any], step: int) -> dict[str, Any]:
        folder = f"{self.log_dir}/{recipe['run_name']}" if self.log_dir else str(self.run_dir / "tensorboard")
        if not is_url(folder):
            Store(folder).check_writable()
            folder = str(Store(folder).path)
        self.step, self.worker = step, Worker("TensorBoard")
        self.worker.send(partial(self._open, folder, recipe, step))
        self.worker.wait(START_PATIENCE)
        return {"tensorboard": without_secrets(folder)}

    def _open(self, folder: str, recipe: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder, purge_step=step + 1 if step else 0)
        self.writer.add_text("recipe", _verbatim(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)), step)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self.worker:
            self.step = self.step if step is None else step
            self.worker.send(partial(self._write_scalars, dict(metrics), self.step))

    def _write_scalars(self, metrics: dict[str, Any], step: int) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if step % self.flush_interval == 0:
            self.writer.flush()

    def log_table(self, columns: list[str], rows: Rows, name: str = "Table", step: int | None = None) -> None:
        if self.worker:
            self.worker.send(partial(self._write_table, columns, rows, name, self.step if step is None else step))

    def _write_table(self, columns: list[str], rows: Rows, name: str, step: int) -> None:
        for number, row in enumerate(rows):
            if name == "histograms":
                self._write_histogram(f"{name}/{row[0]}", row[1], row[2], step)
            else:
                cells = (f"{column}:\n\n{_verbatim(str(cell))}" for column, cell in zip(columns, row, strict=True))
                self.writer.add_text(f"{name}/{number}", "\n\n".join(cells), step)

    def _write_histogram(self, tag: str, edges: list[float], counts: list[int], step: int) -> None:
        bins = [((low + high) / 2, count) for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True)]
        total, squares = (sum(middle**power * count for middle, count in bins) for power in (1, 2))
        self.writer.add_histogram_raw(tag, edges[0], edges[-1], sum(counts), total, squares, edges[1:], counts, step)

    def rewound(self, step: int) -> None:
        if self.worker:
            self.worker.send(partial(self._purge_after, step))

    def _purge_after(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self.writer.file_writer.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def saved(self, record: Record, folder: Store) -> None:
        if worker := self.worker:
            worker.send(lambda: self.writer.flush())  # a resume would not repeat these steps

    def end(self, summary: dict[str, Any]) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.send(lambda: self.writer.close())
            if not worker.wait(3 * START_PATIENCE):
                worker.report("its folder does not answer", "Its files may lack steps, but metrics.jsonl is intact.")
            worker.stop()


def _verbatim(text: str) -> str:
    """Indent it as code, since TensorBoard reads text as Markdown."""
    return textwrap.indent(text, "    ")
