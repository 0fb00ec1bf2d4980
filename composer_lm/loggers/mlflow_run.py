"""MLflow, through a client of its own, so that the server's problems never reach the training thread."""

import io
import json
import logging
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from fnmatch import fnmatch
from functools import partial
from http import HTTPStatus
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import tenacity
import yaml
from pydantic import NonNegativeFloat, PositiveFloat

from composer_lm.checkpoints.record import Record
from composer_lm.checkpoints.run_folder import RECIPE
from composer_lm.loggers.backlog import Backlog
from composer_lm.loggers.origin import Identity, command_as_script
from composer_lm.loggers.tracker import MAY_LACK_STEPS, START_PATIENCE, Rows, Tracker, Worker
from data_tools.common.errors import import_extra
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

_ID_TAG = "composer_lm_id"  # ours to choose, unlike MLflow's run id, so it is known even while the server is down
_LOGGED_TAG = "composer_lm_logged"  # the last step that the server has, and the hash of its recipe
_STATUS = {"finished": "FINISHED", "stopped_early": "FINISHED", "preempted": "KILLED", "failed": "FAILED"}
_BATCH = 999  # with that tag, the most that one request takes


class MLflow(Tracker):
    """Log to MLflow, as one run across resumes. What an outage holds up is sent when the server is back.

    Args:
        experiment_name: default: `MLFLOW_EXPERIMENT_NAME`, else `composer-lm`.
        run_name: default: the recipe's `run_name`.
        tags: the run's tags, as a mapping.
        tracking_uri: a server's URL or a folder. Default: `MLFLOW_TRACKING_URI`, else `./mlruns`.
        run_group: a tag shared by runs that belong together.
        launch_script: a file, such as a Slurm script, to keep beside the recipe and the command.
        flush_interval: the seconds between two uploads.
        rename_metrics: our name -> the name in MLflow.
        ignore_metrics: patterns, with `*`, of metrics to leave out.
        ignore_hyperparameters: patterns of recipe keys to leave out of the parameters.
        timeout: the seconds that the end of the run waits for uploads.
        rank_zero_only: only `true` is accepted, as rank 0 alone logs.
        resume: only `true` is accepted, as a resumed run always continues its MLflow run.
    """

    def __init__(
        self,
        run_dir: Path,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, Any] | None = None,
        tracking_uri: str | None = None,
        run_group: str | None = None,
        launch_script: Path | None = None,
        flush_interval: NonNegativeFloat = 10,
        rename_metrics: dict[str, str] | None = None,
        ignore_metrics: list[str] | None = None,
        ignore_hyperparameters: list[str] | None = None,
        timeout: PositiveFloat = 30,
        rank_zero_only: Literal[True] = True,
        resume: Literal[True] = True,
    ) -> None:
        if tracking_uri and re.match(r"[\w.-]+:\d+(/|$)", tracking_uri):
            raise ValueError(f"`tracking_uri` has no scheme. Write http://{tracking_uri}, or https.")
        self.files: deque[tuple[str, str]] = deque()  # these and the metrics stay here until the server has them
        self.metrics: deque[Any] = deque()
        if launch_script:
            try:
                self.files.append((launch_script.name, without_secrets(launch_script.expanduser().read_text())))
            except OSError as error:
                raise ValueError(f"cannot read {launch_script}: {error.strerror}. Correct `launch_script`.") from None
        self.mlflow = import_extra("mlflow", "mlflow", "The mlflow logger")
        logging.getLogger("mlflow").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the next upload is the retry
        self.experiment = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "composer-lm"
        self.run_name, self.tracking_uri = run_name, tracking_uri
        self.tags = without_secrets(tags or {}) | ({"run_group": run_group} if run_group else {})
        self.flush_interval, self.timeout = flush_interval, timeout
        self.renamed, self.ignored = rename_metrics or {}, ignore_metrics or []
        self.ignored_keys = ignore_hyperparameters or []
        self.identity = Identity(run_dir, "mlflow")
        self.entry: dict[str, Any] = {"run_id": None, "experiment_id": None}  # the summary sees it change
        self.parameters: dict[str, str] = {}
        self.worker: Worker | None = None
        self.client: Any = None
        self.step, self.flushed = 0, 0.0
        self.run_dir, self.backlog = run_dir, Backlog(run_dir, {}, 0)
        self.is_superseded = False

    def begin(self, recipe: dict[str, Any], step: int) -> dict[str, Any]:
        self.identity.settle(recipe)
        self.run_name, self.step = self.run_name or recipe["run_name"], step
        self.backlog = Backlog(self.run_dir, recipe, step)
        kept = ((key, value) for key, value in _flat(recipe) if not _matches(key, self.ignored_keys))
        self.parameters = {_valid_name(key): str(value)[:500] for key, value in kept}
        self.files.append((RECIPE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)))
        self.files.append((f"command-from-step-{step}.sh", command_as_script()))
        self.worker = Worker("MLflow")
        self._flush(self.worker)
        if not self.worker.wait(START_PATIENCE) and not self.entry["run_id"]:
            self.worker.report("the server does not answer", "Training continues, and the metrics follow when it does.")
        return {"mlflow": self.entry}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if not self.worker:
            return
        self.step = self.step if step is None else step
        self.metrics.extend(self._points(metrics, self.step))
        if time.monotonic() - self.flushed >= self.flush_interval and self.worker.is_keeping_up:
            self._flush(self.worker)

    def _points(self, metrics: dict[str, Any], step: int) -> list[Any]:
        now = int(time.time() * 1000)
        return [
            self.mlflow.entities.Metric(_valid_name(self.renamed.get(name, name)), float(value), now, step)
            for name, value in metrics.items()
            if not _matches(name, self.ignored)
        ]

    def log_table(self, columns: list[str], rows: Rows, name: str = "Table", step: int | None = None) -> None:
        if self.worker:
            table = json.dumps({"columns": columns, "data": rows}, default=str)
            self.files.append((f"{_valid_name(name)}/step-{self.step if step is None else step}.json", table))

    def rewound(self, step: int) -> None:
        if self.worker:
            self.worker.send(self.backlog.forget_repeats)

    def saved(self, record: Record, folder: Store) -> None:
        if worker := self.worker:
            self._flush(worker)  # a resume would not repeat these steps

    def end(self, summary: dict[str, Any]) -> None:
        worker, self.worker = self.worker, None
        if not worker:
            return
        self.identity.release(summary["status"])
        if summary["status"] == "superseded":  # the newer attempt sends what is missing, and ends the run
            self.is_superseded = True
            worker.stop()
            return
        deadline = time.monotonic() + 0.8 * self.timeout  # the rest is for the tasks after one that keeps failing
        terminate = partial(self._terminate, summary["status"])
        with redirect_stdout(io.StringIO()):  # where MLflow prints links
            for task in (self._send_metrics, self._send_parameters, self._send_files, terminate):
                worker.send(partial(_retry_until, task, deadline))
            is_done = worker.wait(self.timeout)
        if not is_done:
            worker.report(f"the upload took over {self.timeout:g} s", MAY_LACK_STEPS)
        worker.stop()

    def _flush(self, worker: Worker) -> None:
        self.flushed = time.monotonic()
        for task in (self._send_metrics, self._send_parameters, self._send_files):  # one may fail alone
            worker.send(partial(self._unless_superseded, task))

    def _unless_superseded(self, task: Callable[[], None]) -> None:
        if not self.is_superseded:
            task()

    def _run_id(self) -> str:
        """Find or create the run, the first time that the server answers."""
        if not self.entry["run_id"]:
            if self.tracking_uri:  # a client sends its artifacts to this address, and not to its own
                self.mlflow.set_tracking_uri(self.tracking_uri)
            self.client = client = self.mlflow.MlflowClient(self.tracking_uri)
            known = client.get_experiment_by_name(self.experiment)
            experiment = known.experiment_id if known else client.create_experiment(self.experiment)
            if found := client.search_runs([experiment], f"tags.{_ID_TAG} = '{self.identity.value}'", max_results=1):
                run = found[0]
                client.update_run(run.info.run_id, "RUNNING", self.run_name)
                self._catch_up(run.data)
            else:
                run = client.create_run(experiment, tags={_ID_TAG: self.identity.value}, run_name=self.run_name)
            self.entry |= {"run_id": run.info.run_id, "experiment_id": experiment}
        return self.entry["run_id"]

    def _catch_up(self, logged: Any) -> None:
        if logged.metrics and _LOGGED_TAG not in logged.tags:  # the first release did not note how far it had come
            return
        last_step, _, recipe = logged.tags.get(_LOGGED_TAG, "-1").partition(" ")
        rows = self.backlog.catch_up(int(last_step), recipe)
        self.metrics.extendleft(reversed([point for step, row in rows for point in self._points(row, step)]))

    def _send_metrics(self) -> None:
        run_id = self._run_id()
        while points := [self.metrics[n] for n in range(min(len(self.metrics), _BATCH + 1))]:
            if self.is_superseded:
                return
            batch, whole_until = points, points[-1].step
            if len(points) > _BATCH:  # end with a whole step, if one fits
                batch = list(takewhile(lambda point: point.step != points[-1].step, points)) or points[:_BATCH]
                whole_until = batch[-1].step - (batch[-1].step == points[-1].step)
            try:
                if new := [point for point in batch if not self.backlog.is_repeated(point.step)]:
                    tag = self.mlflow.entities.RunTag(_LOGGED_TAG, f"{whole_until} {self.backlog.recipe}")
                    self.client.log_batch(run_id, metrics=new, tags=[tag])
            except Exception as error:
                if _status(error) == HTTPStatus.BAD_REQUEST:  # it would be refused again, and hold up the others
                    self._drop(len(batch))
                raise
            self._drop(len(batch))

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self.metrics.popleft()

    def _send_parameters(self) -> None:
        """MLflow lets no parameter change, so what a resume has changed becomes a tag."""
        if not self.parameters:
            return
        run_id, entities = self._run_id(), self.mlflow.entities
        first = self.client.get_run(run_id).data.params
        changed = {f"changed.{key}": value for key, value in self.parameters.items() if first.get(key, value) != value}
        self.client.log_batch(
            run_id,
            params=[entities.Param(key, value) for key, value in self.parameters.items() if key not in first],
            tags=[entities.RunTag(_valid_name(key), str(value)) for key, value in (self.tags | changed).items()],
        )
        self.parameters = {}

    def _send_files(self) -> None:
        while self.files:
            run_id, (name, text) = self._run_id(), self.files[0]
            self.client.log_text(run_id, text, name)
            self.files.popleft()

    def _terminate(self, status: str) -> None:
        run_id = self._run_id()
        self.client.set_terminated(run_id, _STATUS[status])

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.identity.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.identity.value = state["id"]


def _retry_until(task: Callable[[], None], deadline: float) -> None:
    """Retry while the server is overloaded or down. At the end of a run, no later upload would."""
    tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _status(error) >= HTTPStatus.TOO_MANY_REQUESTS),
        wait=tenacity.wait_exponential(multiplier=0.1, max=2),
        stop=lambda _: time.monotonic() > deadline,
        reraise=True,
    )(task)


def _status(error: Any) -> int:
    """The HTTP status of MLflow's own errors, and of those that its upload of files lets through. Otherwise 0."""
    if hasattr(error, "get_http_status_code"):
        return error.get_http_status_code()
    return getattr(getattr(error, "response", None), "status_code", 0)


def _flat(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _valid_name(name: str) -> str:
    return re.sub(r"[^/\w.\- ]", "_", name)[:240]


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
