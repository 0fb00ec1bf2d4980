"""Progress on stderr: one bar on a terminal, and plain lines in a log file."""

import logging
import re
import sys
import time
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination
from tqdm import tqdm

from composer_lm.recipe.durations import Every
from composer_lm.report.text import score_lines

log = logging.getLogger(__name__)

# These are left to metrics.jsonl.
_DETAILS = re.compile(r"(_micro|_weighted|/(precision|recall)_macro|/nll_per_document|/(acc|exact_match)\.\w+)$")


class Progress(LoggerDestination):
    def __init__(self, total_steps: int, every: Every, eval_labels: list[str]) -> None:
        self.total_steps = total_steps
        self.every = every
        self.eval_prefixes = tuple(f"{label}/" for label in eval_labels)
        self.bar: tqdm | None = None
        self.first: tuple[int, float] | None = None  # the first step seen, and when

    def log_metrics(self, metrics: dict[str, Any], step: int = 0) -> None:
        if "train/loss" in metrics:
            self._show_training(metrics, step)
        shown = (name for name in metrics if name.startswith(self.eval_prefixes) and not _DETAILS.search(name))
        for line in score_lines({name: metrics[name] for name in shown}):
            log.info(f"step {step}: {line}")

    def _show_training(self, metrics: dict[str, Any], step: int) -> None:
        status = f"loss {metrics['train/loss']:.4f}  lr {metrics['lr']:.2e}"
        status += f"  {metrics['throughput/tokens_per_sec']:,.0f} tok/s"
        self.first = first_step, started = self.first or (step, time.monotonic())
        if step > first_step:
            remaining = (time.monotonic() - started) / (step - first_step) * (self.total_steps - step)
            status += f"  ETA {tqdm.format_interval(remaining)}"
        if sys.stderr.isatty():
            if self.bar is None:
                layout = "step {n}/{total} |{bar}| {desc}"
                self.bar = tqdm(total=self.total_steps, bar_format=layout, mininterval=0.5, dynamic_ncols=True)
            self.bar.set_description_str(status, refresh=False)
            self.bar.update(step - self.bar.n)
        elif self.every.is_due(step) or step in (first_step, self.total_steps):
            self.every.restart()
            log.info(f"step {step}/{self.total_steps}  {status}")

    def close(self, state: State, logger: Logger) -> None:
        if self.bar is not None:
            self.bar.close()
