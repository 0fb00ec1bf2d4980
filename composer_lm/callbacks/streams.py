"""What each stream of a mixture has given to a run."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import dist
from torch import Tensor

from composer_lm.data.order import DataOrder
from composer_lm.models.network import IGNORE
from composer_lm.tasks.task import Task

log = logging.getLogger(__name__)


class StreamMetrics(Callback):
    """Logs each stream's tokens and epochs so far, and its loss in each step that scores any of its tokens.

    `order` gives the run's current data order. It is None under the first release's, which counts no rows by stream.
    """

    def __init__(self, names: list[str], task: Task, seq_len: int, order: Callable[[], DataOrder] | None) -> None:
        self.names, self.task, self.seq_len, self.order = names, task, seq_len, order
        task.keeps_row_losses = True
        self.short_by = dict.fromkeys(names, 0)  # tokens, as labelled rows and those of a length warm-up are shorter
        self.parts: list[Tensor] = []
        self.sums = torch.zeros(3, len(names))  # of the step: the losses, the scored tokens, and the tokens short

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.parts = []

    def after_forward(self, state: State, logger: Logger) -> None:
        losses, self.task.row_losses, batch = self.task.row_losses, None, state.batch
        if self.task.keeps_row_losses and (losses is None or "stream" not in batch):
            log.warning("This model or task gives no loss for each row, so the streams' losses are not logged.")
            self.task.keeps_row_losses = False
        if "stream" in batch:
            short = batch["real"] * (self.seq_len - batch.get("lengths", batch["input_ids"].shape[1]))
            scored = (batch["targets"] != IGNORE).reshape(len(short), -1).sum(1) * (losses is not None)
            columns = torch.stack([each.float() for each in (scored if losses is None else losses, scored, short)])
            is_from = batch["stream"] == torch.arange(len(self.names), device=short.device)[:, None]
            self.parts.append(torch.where(is_from, columns[:, None], 0).sum(2))

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self.parts:
            sums = torch.stack(self.parts).sum(0)
            dist.all_reduce(sums)
            self.sums = sums.to("cpu", non_blocking=sums.is_cuda)  # complete once Composer has waited for the loss

    def batch_end(self, state: State, logger: Logger) -> None:
        step, metrics = state.timestamp.batch.value, {}
        for name, loss, scored, short in zip(self.names, *self.sums.tolist(), strict=True):
            self.short_by[name] += round(short)
            if scored:
                metrics[f"stream/{name}/loss"] = loss / scored
        if order := self.order and self.order():
            for name, rows, passes in zip(self.names, order.trained(step), order.passes(step), strict=True):
                metrics[f"stream/{name}/tokens"] = rows * self.seq_len - self.short_by[name]
                metrics[f"stream/{name}/epochs"] = passes
        logger.log_metrics(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"short_by": list(self.short_by.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = dict(state["short_by"])
        self.short_by = {name: saved.get(name, 0) for name in self.names}
