"""What each stream of a mixture has given to a run."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import dist

from composer_lm.data.order import DataOrder
from composer_lm.models.network import IGNORE
from composer_lm.tasks.task import Task

log = logging.getLogger(__name__)


class StreamMetrics(Callback):
    """Logs each stream's tokens and epochs so far, and its loss in each step that scores any of its tokens.

    `order` gives the run's present order. The first release's has no place for each stream, and then it is None.
    """

    def __init__(self, names: list[str], task: Task, order: Callable[[], DataOrder] | None) -> None:
        self.names, self.task, self.order = names, task, order
        task.keeps_row_losses = True
        self.short_by = dict.fromkeys(names, 0.0)  # tokens, where the run has counted rows as less than whole
        self.sums = torch.zeros(2, len(names))  # of the step's losses, and of its scored tokens

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.parts: list[torch.Tensor] = []

    def after_forward(self, state: State, logger: Logger) -> None:
        losses, self.task.row_losses, batch = self.task.row_losses, None, state.batch
        if losses is not None and "stream" in batch:
            scored = (batch["targets"] != IGNORE).reshape(len(losses), -1).sum(1)
            is_from = batch["stream"] == torch.arange(len(self.names), device=losses.device)[:, None]
            self.parts.append(torch.where(is_from, torch.stack([losses.float(), scored.float()])[:, None], 0).sum(2))

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self.parts:
            sums = torch.stack(self.parts).sum(0)
            dist.all_reduce(sums)
            self.sums = sums.to("cpu", non_blocking=sums.is_cuda)  # complete once Composer has waited for the loss
        elif self.task.keeps_row_losses:
            log.warning("This model or task gives no loss for each row, so the streams' losses are not logged.")
            self.task.keeps_row_losses = False

    def batch_end(self, state: State, logger: Logger) -> None:
        metrics = self._amounts(state, self.order()) if self.order else {}
        for name, loss, scored in zip(self.names, *self.sums.tolist(), strict=True):
            if scored:
                metrics[f"stream/{name}/loss"] = loss / scored
        logger.log_metrics(metrics)

    def _amounts(self, state: State, order: DataOrder) -> dict[str, float]:
        step, seq_len, metrics = state.timestamp.batch.value, order.clock.seq_len, dict[str, float]()
        before, now = order.trained(step - 1), order.trained(step)
        row_tokens = (state.timestamp.token.value - state.previous_timestamp.token.value) / (sum(now) - sum(before))
        for name, earlier, rows, passes in zip(self.names, before, now, order.passes(step), strict=True):
            self.short_by[name] += (rows - earlier) * (seq_len - row_tokens)
            metrics[f"stream/{name}/tokens"] = rows * seq_len - round(self.short_by[name])
            metrics[f"stream/{name}/epochs"] = passes
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"short_by": list(self.short_by.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = dict(state["short_by"])
        self.short_by = {name: saved.get(name, 0.0) for name in self.names}
