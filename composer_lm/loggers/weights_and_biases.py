"""Weights & Biases. Composer's own logger calls methods that wandb no longer has, and opens a run at each resume.

Logging online and syncing have not run against W&B's hosted service.
"""

import inspect
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from composer_lm import compat
from composer_lm.checkpoints.artifacts import aliases, artifact_name, default_project, import_wandb, is_logged_in
from composer_lm.checkpoints.record import FILENAME, Record
from composer_lm.checkpoints.store import stored_files
from composer_lm.distributed.signals import Preempted
from composer_lm.loggers.backlog import Backlog
from composer_lm.loggers.origin import Identity, code_files, command
from composer_lm.loggers.tracker import MAY_LACK_STEPS, START_PATIENCE, Rows, Tracker, Worker
from composer_lm.loggers.wandb_files import last_values
from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

_RECIPE = "recipe_hash"  # in each attempt's first row
_EXIT_CODES = {"failed": 1, "preempted": Preempted.exit_status}


class WandB(Tracker):
    """Log to Weights & Biases, as one run across resumes. Without a login or a connection, log offline.

    Args:
        project: the project's name. Default: `WANDB_PROJECT`, else `composer-lm`.
        entity: the user or team.
        name: the run's name. Default: the recipe's `run_name`.
        group: a name shared by runs that belong together.
        tags: the run's tags.
        job_type: the kind of run, within its group.
        mode: default: `WANDB_MODE`, else online.
        sync_at_end: upload what was logged offline, when the run ends.
        log_code: upload composer-lm's source and the recipe's `code_paths`.
        log_artifacts: upload every checkpoint, so that `wandb:<run-id>[:alias]` names it.
        timeout: the seconds that the end of the run waits for uploads.
        rank_zero_only: only `true` is accepted, as rank 0 alone logs.
        init_kwargs: further arguments of `wandb.init`.
    """

    def __init__(
        self,
        run_dir: Path,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        job_type: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        sync_at_end: bool = False,
        log_code: bool = False,
        log_artifacts: bool = False,
        timeout: PositiveFloat = 60,
        rank_zero_only: Literal[True] = True,
        init_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.wandb = import_wandb()
        named = {"project": project, "entity": entity, "name": name, "group": group, "tags": tags}
        self.options = self._checked(named | {"job_type": job_type, "mode": mode}, init_kwargs or {})
        self.agents_run = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
        self.folder = Path(self.options.setdefault("dir", run_dir)).absolute() / "wandb"
        self.sync_at_end, self.log_code, self.log_artifacts = sync_at_end, log_code, log_artifacts
        self.timeout = timeout
        self.identity = Identity(run_dir, "wandb")
        self.entry: dict[str, Any] = {"run_id": None, "mode": None, "url": None}  # the summary sees it change
        self.config: dict[str, Any] = without_secrets(dict(self.options.pop("config", {})))
        self.worker: Worker | None = None
        self.run: Any = None
        self.step = self.position = self.shift = 0
        self.run_dir, self.backlog = run_dir, Backlog(run_dir, {}, 0)
        self.has_logged = False

    def _checked(self, named: dict[str, Any], further: dict[str, Any]) -> dict[str, Any]:
        known = inspect.signature(self.wandb.init).parameters
        for key in further:
            if key not in known:
                raise ValueError(f"`init_kwargs` has '{key}', which wandb.init lacks. {did_you_mean(key, known)}")
            if named.get(key) is not None:
                raise ValueError(f"'{key}' is in `init_kwargs` too. Remove one of them.")
        given = {key: value for key, value in named.items() if value is not None}
        options: dict[str, Any] = {"project": default_project(), **given, **further}
        try:
            self.wandb.Settings(**options.get("settings", {}))
            self.wandb.Settings(project=options["project"], run_tags=options.get("tags"), run_id=options.get("id"))
        except (ValueError, TypeError, self.wandb.Error) as error:
            raise ValueError(f"W&B refuses an option: {' '.join(str(error).split())}") from None
        return options

    def begin(self, recipe: dict[str, Any], step: int) -> dict[str, Any]:
        if self.log_artifacts and not recipe.get("save_folder"):
            raise InputError("loggers.wandb.log_artifacts: no checkpoints are saved. Set save_folder, or remove it.")
        self.entry["run_id"] = self.agents_run or self.options.get("id") or self.identity.settle(recipe)
        self.config, self.step = recipe | self.config, step
        self.backlog = Backlog(self.run_dir, recipe, step)
        self.worker = Worker("W&B")
        self.worker.send(partial(self._open, self.worker, recipe["run_name"]))
        if self.log_code:
            self.worker.send(partial(self._log_code, recipe.get("code_paths", [])))
        self.worker.wait(START_PATIENCE)
        return {"wandb": self.entry}

    def _open(self, worker: Worker, name: str) -> None:
        settings = {
            "console": "off",
            "save_code": False,
            "x_disable_meta": command() != sys.orig_argv,  # which holds the command line, secrets and all
            "init_timeout": 2 * START_PATIENCE,
            "finish_timeout": self.timeout,
            "finish_timeout_raises": True,
        } | self.options.get("settings", {})
        ours = {"name": name, "id": self.entry["run_id"], "resume": "allow", "reinit": "create_new"}
        options = ours | self.options | {"settings": settings}
        if self.agents_run:  # `wandb agent` has made the run, and names it in the environment
            options = {key: value for key, value in options.items() if key not in ("id", "project", "entity")}
        init = partial(self.wandb.init, **options, config=self.config)
        mode = self.options.get("mode") or self.wandb.setup().settings.mode
        if mode not in ("offline", "dryrun", "disabled"):
            try:
                if not is_logged_in():
                    raise InputError("there is no login (run `wandb login`, or set WANDB_API_KEY)")
                self.run = init(mode=mode)
            except Exception as error:
                worker.report(error, f"Logging offline instead. To upload it later: {self._sync_command}")
                mode, worker.has_reported = "offline", False  # a problem from here on is another one
                self.wandb.teardown()  # W&B's service holds on to the id of a run that failed to open
        offline_parts = self._offline_parts()
        self.run = self.run or init(mode=mode)
        self.run.define_metric("*", step_metric="step")
        self.run.define_metric(_RECIPE, hidden=True)
        self.position = self.run.step
        self.entry |= {"mode": mode, "url": self.run.url if mode == "online" else None}
        if self.entry["url"]:
            log.info(f"W&B: {self.entry['url']}")
        self._catch_up(offline_parts)

    def _catch_up(self, offline_parts: list[Path]) -> None:
        """The newest row is in the service's summary or, offline, in an earlier attempt's file."""
        names = ("step", _RECIPE)
        on_the_service = {name: self.run.summary.get(name) for name in names} if self.run.resumed else {}
        on_disk = (last_values(part, names) for part in reversed(offline_parts))
        if offline_parts or self.run.resumed:
            last = next((row for row in chain([on_the_service], on_disk) if row.get("step") is not None), {})
            for step, row in self.backlog.catch_up(last.get("step", -1), last.get(_RECIPE)):
                self._log(row, step)

    def _log_code(self, code_paths: list[str]) -> None:
        with tempfile.TemporaryDirectory() as root:  # W&B takes code from one folder
            for name, path in code_files(code_paths).items():
                Store(str(path)).download(Path(root, name))
            self.run.log_code(root, name=f"source-{self.entry['run_id']}")

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        hyperparameters = without_secrets(hyperparameters)
        if self.worker:
            self.worker.send(lambda: self.run.config.update(hyperparameters, allow_val_change=True))
        else:
            self.config |= hyperparameters

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self.worker:
            self.step = self.step if step is None else step
            self.worker.send(partial(self._log, dict(metrics), self.step))

    def log_table(self, columns: list[str], rows: Rows, name: str = "Table", step: int | None = None) -> None:
        if self.worker:
            self.worker.send(partial(self._log_table, columns, rows, name, self.step if step is None else step))

    def _log_table(self, columns: list[str], rows: Rows, name: str, step: int) -> None:
        if name == "histograms":
            histogram = self.wandb.Histogram
            self._log({f"{name}/{of}": histogram(np_histogram=(counts, edges)) for of, edges, counts in rows}, step)
        else:
            self._log({name: self.wandb.Table(columns=list(columns), data=[list(row) for row in rows])}, step)

    def _log(self, row: dict[str, Any], step: int) -> None:
        if self.backlog.is_repeated(step):
            return
        if not self.has_logged:
            row, self.has_logged = row | {_RECIPE: self.backlog.recipe}, True
        # W&B drops a row whose own step goes back. So that one runs ahead after a rewind, and the charts use ours.
        self.shift = max(self.shift, self.position - step)
        self.position = step + self.shift
        self.run.log({**row, "step": step}, step=self.position)

    def rewound(self, step: int) -> None:
        if self.worker:
            self.worker.send(self.backlog.forget_repeats)

    def saved(self, record: Record, folder: Store) -> None:
        """The files are copied to W&B's staging folder now, since retention may remove them before they are sent."""
        if not (self.worker and self.log_artifacts):
            return
        try:
            artifact = self.wandb.Artifact(artifact_name(self.entry["run_id"]), "model", metadata={"step": record.step})
            for name, file in (stored_files(folder, record) | {FILENAME: folder / FILENAME}).items():
                with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
                    path = Path(scratch, "file") if folder.is_remote else file.path
                    if folder.is_remote:
                        file.download(path)
                    artifact.add_file(str(path), name, skip_cache=True)
        except Exception as error:
            self.worker.report(error, f"The checkpoint {folder} is intact, but is not uploaded.")
        else:
            self.worker.send(lambda: self.run.log_artifact(artifact, aliases=aliases(record)))

    def end(self, summary: dict[str, Any]) -> None:
        worker, self.worker = self.worker, None
        if not worker:
            return
        self.identity.release(summary["status"])
        worker.send(partial(self._finish, worker, summary))
        if not worker.wait(self.timeout + START_PATIENCE):
            worker.report("there is no answer", MAY_LACK_STEPS)
        worker.stop()
        # A preempted run has no time to spare, and its last attempt uploads every part.
        if self.sync_at_end and summary["status"] not in ("preempted", "superseded"):
            self._sync()

    def _finish(self, worker: Worker, summary: dict[str, Any]) -> None:
        status = summary["status"]
        try:
            if status == "superseded":
                compat.leave_wandb_run(self.run)
                return
            self.run.summary.update({key: summary[key] for key in ("status", "best", "parameters") if summary.get(key)})
            if status == "preempted":  # a sweep requeues a run that is marked so and then fails
                self.run.mark_preempting()
            self.run.finish(exit_code=_EXIT_CODES.get(status, 0))
        except TimeoutError:
            rest = shlex.join(["wandb", "sync", str(Path(self.run.dir).parent)])
            worker.report(f"the upload took over {self.timeout:g} s", f"To upload the rest: {rest}")

    @property
    def _sync_command(self) -> str:
        return f"wandb sync {shlex.quote(str(self.folder))}/offline-run-*"

    def _offline_parts(self) -> list[Path]:
        """The file of each attempt at this run that logged offline, oldest first."""
        return sorted(self.folder.glob(f"offline-run-*/run-{self.entry['run_id']}.wandb"))

    def _unsynced(self) -> list[str]:
        return [str(file.parent) for file in self._offline_parts() if not file.with_suffix(".wandb.synced").exists()]

    def _sync(self) -> None:
        """Run `wandb sync` in a process with no terminal, so that it cannot prompt and can be ended."""
        if not (parts := self._unsynced()):
            return
        sync = [sys.executable, "-m", "wandb", "sync", *parts]
        online = os.environ | {"WANDB_MODE": "online", "WANDB_SILENT": "false"}
        with suppress(subprocess.TimeoutExpired, OSError), (self.folder / "sync.log").open("w") as out:
            subprocess.run(sync, env=online, stdin=subprocess.DEVNULL, stdout=out, stderr=out, timeout=self.timeout)
        if self._unsynced():
            log.warning(f"W&B: the sync did not complete (see {self.folder}/sync.log). To retry: {self._sync_command}")
        else:
            log.info("W&B: synced.")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.identity.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.identity.value = state["run_id"]
