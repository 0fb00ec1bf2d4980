"""What a run reports to an experiment tracker, and the thread that keeps its delays and errors away from training."""

import logging
from collections.abc import Callable
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

from composer.loggers import LoggerDestination

from composer_lm.checkpoints.record import Record
from data_tools.common.old_names import renamed_arguments
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

START_PATIENCE = 10.0  # seconds that a run waits for a tracker before it trains regardless
MAY_LACK_STEPS = "Its run may lack steps, but metrics.jsonl is intact."
Rows = list[list[Any]]  # of a table


class Tracker(LoggerDestination):
    """A logger that also hears how a run begins, saves and ends. These methods are called on rank 0 alone."""

    def begin(self, recipe: dict[str, Any], step: int) -> dict[str, Any]:
        """The run starts, or resumes from `step`. `recipe` is free of secrets. Returns entries for summary.json."""
        return {}

    def saved(self, record: Record, folder: Store) -> None:
        """A checkpoint is complete. This runs on the uploader's thread, and retention waits for it."""

    def rewound(self, step: int) -> None:
        """The run has gone back to `step`. The steps after it will be logged again, some with other values."""

    def end(self, summary: dict[str, Any]) -> None:
        """The run has ended, as its `status` says, and its folder is complete.

        `superseded` means that a newer attempt has taken it over, so only this process's part in it ends.
        """


class Worker:
    """Does a tracker's tasks in order, on a thread. One that fails is skipped, and only the first problem is shown."""

    def __init__(self, tracker: str) -> None:
        self.tracker = tracker
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.has_reported = False
        Thread(target=self._work, name=tracker, daemon=True).start()

    @property
    def is_keeping_up(self) -> bool:
        return self._tasks.empty()

    @renamed_arguments(errand="task")
    def send(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def wait(self, seconds: float) -> bool:
        """Whether all that was sent has been tried in that time."""
        done = Event()
        self.send(done.set)
        return done.wait(seconds)

    def stop(self) -> None:
        self._tasks.put(None)

    @renamed_arguments(trouble="problem")
    def report(self, problem: object, outcome: str = "The run is not affected, and metrics.jsonl is intact.") -> None:
        cause = without_secrets(" ".join(str(problem).split()) or repr(problem))[:300].rstrip(".")
        log.log(logging.DEBUG if self.has_reported else logging.WARNING, f"{self.tracker}: {cause}. {outcome}")
        self.has_reported = True

    tell, dismiss = report, stop  # their names in the first release

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                self.report(error)
