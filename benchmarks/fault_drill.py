"""Interrupt training at random moments in random ways, and check that it always ends as if undisturbed.

    python -m benchmarks.fault_drill --faults 100 --seed 0 [--work pretraining|dpo|grpo] [--ranks N]

The seed fixes the faults and their order. Where each one lands also depends on the machine's timing. When a run ends
with faults to spare, another begins. Two runs of three save to S3, which throttles 3% of all requests, and the third
to a shared disk. On several ranks they take turns at sharded checkpoints, DDP and full ones.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals

from benchmarks.drill_work import SHARDS, WORK
from benchmarks.faults import IN_EXPORT, IN_SAVE, OUTAGE, RETURNING, THROTTLING, Fault, Tally
from composer_lm.checkpoints.store import CheckpointStore, step_of
from data_tools.common.storage import Store
from tests import loopback, runs
from tests.processes import GROUP, Hang, Launch
from tests.proxy import Proxy, s3_proxy

SETTINGS = [
    "train_loader.num_workers=2",
    "eval_loader.num_workers=1",
    "device_train_microbatch_size=2",  # so that steps are abandoned
    "callbacks.optimizer_monitor.batch_log_interval=1",  # so that the history is long
    "save_interval=4ba",
    "eval_interval=6ba",
    "console_log_interval=1ba",
]
STRATEGIES = ["fsdp_config.state_dict_type=sharded", "fsdp_config=null", "fsdp_config.state_dict_type=full"]
USERS_FILES = ("checkpoints/job.log", "checkpoints/ba4/notes.txt", "model/job.log")
SECONDS_TO_STOP = 90
SHOWN = 12_000  # characters of a failed command's output, enough for the stacks of all its threads


@dataclass(frozen=True)
class Run:
    """One run: what outlives its machines is in `store`."""

    store: Store
    machine: Path
    ranks: int
    settings: list[str]

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.store / "checkpoints")

    def launch(self, machine: Path | None = None) -> Launch:
        (machine := machine or self.machine).mkdir(exist_ok=True)
        places = [f"save_folder={self.checkpoints.store}", f"export_folder={self.store / 'model'}"]
        overrides = runs.tiny(SHARDS, "run", *self.settings, *places)
        if self.ranks == 1:
            return Launch.forked(overrides, machine)
        return Launch(self.ranks, overrides, machine, [sys.executable, runs.TRAIN, runs.GPT, f"--ranks={self.ranks}"])

    def saved_step(self) -> int:
        return max(map(step_of, self.checkpoints.complete()), default=0)

    def finished_files(self) -> dict[str, str | None]:
        """The version of each file that an older attempt must not touch."""
        store, names = self.checkpoints.store, ["summary.json", "metrics.jsonl"]
        for name in self.checkpoints.complete():
            record = self.checkpoints.record(name)
            names += [f"{name}/{file}" for file in (*record.files, "record.json")]
            names += [f"shared/{file}" for file in record.shared]
        return {name: (store / name).version() for name in names}


@dataclass
class Drill:
    ranks: int
    steps: int
    settings: list[str]
    folder: Path
    proxy: Proxy
    pending: deque[Fault]
    tally: Tally = field(default_factory=Tally)
    seconds_to_start: float = 0.0
    seconds_to_export: float = 0.0

    def run(self) -> None:
        while self.pending:
            turn = self.tally.runs % 3
            strategy = (self.tally.runs // 3 + turn) % 3 if self.ranks > 1 else 2
            reference = self._run(f"undisturbed-{strategy}", strategy, is_on_disk=True)
            if not reference.machine.exists():
                self._train_undisturbed(reference)
            run = self._run(f"disturbed-{self.tally.runs}", strategy, is_on_disk=turn == 2)
            for name in USERS_FILES:
                (run.store / name).write(name.encode())
            self.proxy.throttle(0.03, seed=self.tally.runs)
            self._train_disturbed(run)
            self.tally.runs += 1
            self._compare(run, reference)

    def _run(self, name: str, strategy: int, is_on_disk: bool) -> Run:
        store = Store(str(self.folder / "disk" / name) if is_on_disk else f"s3://bucket/{name}")
        settings = [*SETTINGS, *self.settings, STRATEGIES[strategy], f"max_duration={self.steps}ba"]
        return Run(store, self.folder / name, self.ranks, settings)

    def _train_undisturbed(self, run: Run) -> None:
        with run.launch() as launch:
            started = time.monotonic()
            launch.wait_for(lambda: _steps_done(launch) >= 0)
            self.seconds_to_start = time.monotonic() - started
            _follow(launch, until="Finished at")
            started = time.monotonic()
            _follow(launch, until="Exported")
            self.seconds_to_export = time.monotonic() - started
            if _finish(launch):
                sys.exit(f"The undisturbed run failed:\n{launch.output[-SHOWN:]}")

    def _compare(self, run: Run, reference: Run) -> None:
        try:
            runs.assert_same_run(run.machine / "run", reference.machine / "run")
        except AssertionError as difference:
            self.tally.problem("divergences", f"{run.store} {difference}")
        exported, expected = (
            {n: (r.store / "model" / n).read() for n in (r.store / "model").files()} for r in (run, reference)
        )
        for name in (exported.keys() | expected.keys()) - {"job.log"}:
            if name not in exported or name not in expected or (name[0] != "." and exported[name] != expected[name]):
                self.tally.problem("lost or changed files", f"{run.store}/model/{name}")
        for name in USERS_FILES:
            if not (run.store / name).version() or (run.store / name).read() != name.encode():
                self.tally.problem("lost or changed files", run.store / name)
        kept = run.checkpoints.complete()  # the one before the last may be of a step at which the run was stopped
        if len(kept) < 2 or kept[-1] != f"ba{self.steps}":
            self.tally.problem("lost checkpoints", f"{run.store} ends with {kept}")

    def _train_disturbed(self, run: Run) -> None:
        failures_in_a_row = 0
        while failures_in_a_row < 3:
            saved, problems, faults = run.saved_step(), self.tally.problems.total(), len(self.tally.faults)
            with run.launch() as launch:
                try:
                    is_finished = self._disturb(launch, run)
                except _ExportKilled:
                    is_finished = False
                except Hang as hang:
                    is_finished = False
                    self.tally.problem("hangs", hang)
                # Starting again from an earlier step would end bit-identical too.
                resumed = re.search(r"Resuming from step (\d+)", launch.output)
                is_behind = _steps_done(launch) > 0 and (int(resumed[1]) if resumed else 0) < saved
                if is_behind or "damaged" in launch.output:
                    self.tally.problem("lost checkpoints", f"step {saved} was saved, but:\n{launch.output[:SHOWN]}")
            if is_finished:
                return
            if any(fault.wipes for fault in self.tally.faults[faults:]):
                shutil.rmtree(run.machine)
            failures_in_a_row = failures_in_a_row + 1 if self.tally.problems.total() > problems else 0
        self.tally.show()
        sys.exit("Three starts in a row went wrong.")

    def _disturb(self, launch: Launch, run: Run) -> bool:
        """Strike until the command exits. Returns whether it has finished the run."""
        while (fault := self._next_fault(launch)) and self._await_moment(launch, run, fault):
            self.pending.remove(fault)
            self.tally.count(fault)
            if fault.what == RETURNING:
                self._replace_and_bring_back(launch, run, fault)
                return False
            if fault.what not in (OUTAGE, THROTTLING):
                return self._signal(launch, run, fault)
            self.proxy.throttle(1 if fault.what == OUTAGE else 0.3, [fault.target], len(self.tally.faults))
            time.sleep(1 + 7 * fault.chance)
            self.proxy.throttle(0.03, seed=len(self.tally.faults))
        if status := _finish(launch):
            self.tally.problem("wrong exits", f"{status} without a signal:\n{launch.output[-SHOWN:]}")
        return status == 0

    def _next_fault(self, launch: Launch) -> Fault | None:
        """A fault of the start-up waits for the next start, and one of the export for the end of the run."""
        fitting = [fault for fault in self.pending if fault.steps is not None or _steps_done(launch) < 0]
        return next(iter([fault for fault in fitting if fault.what != IN_EXPORT] or fitting), None)

    def _await_moment(self, launch: Launch, run: Run, fault: Fault) -> bool:
        """Returns whether there is still a run to strike. If it has come to its export, that is struck instead."""
        done = max(_steps_done(launch), 0)
        if fault.steps is None:
            time.sleep(fault.chance * self.seconds_to_start)
            return launch.is_running
        if fault.what == IN_EXPORT:
            _follow(launch, until="Finished at")
        launch.wait_for(lambda: _steps_done(launch) >= done + fault.steps or "Finished at" in launch.output)
        if fault.what == IN_SAVE:
            launch.wait_for(lambda: _is_saving(run) or "Finished at" in launch.output)
        if "Finished at" not in launch.output:
            time.sleep(fault.chance * 0.1 * (fault.what != IN_SAVE or run.store.is_remote))
            return launch.is_running
        if in_export := next((other for other in self.pending if other.what == IN_EXPORT), None):
            time.sleep(in_export.chance * self.seconds_to_export)
            if launch.is_running and "Exported" not in launch.output:
                self.pending.remove(in_export)
                self.tally.count(in_export)
                launch.send(SIGKILL, GROUP)
                raise _ExportKilled
        return False

    def _signal(self, launch: Launch, run: Run, fault: Fault) -> bool:
        # At its very end a run is no longer listening, and has nothing left to save.
        is_training = _steps_done(launch) > 0 and f"step {self.steps}/" not in launch.output
        number, sent = fault.what if isinstance(fault.what, Signals) else SIGKILL, time.monotonic()
        launch.send(number, fault.target)
        status = launch.wait(SECONDS_TO_STOP)
        if status and is_training and number != SIGKILL:
            if number == SIGTERM:
                self.tally.seconds_to_exit.append(time.monotonic() - sent)
            summary, saved = runs.summary(run.machine / "run"), run.saved_step()
            if (status, summary["status"], summary["step"]) != (143, "preempted", saved):
                account = f"{status}, {summary['status']} at step {summary['step']} with {saved} saved"
                self.tally.problem("wrong exits", f"{account}:\n{launch.output[-SHOWN:]}")
        return status == 0 and "Exported" in launch.output

    def _replace_and_bring_back(self, older: Launch, run: Run, fault: Fault) -> None:
        """Freeze the node, let another machine train on for a while and save, and then wake the first."""
        if fault.chance < 0.5:
            older.wait_for(lambda: _is_saving(run) or "Finished at" in older.output)
            time.sleep(fault.chance * 0.2 * run.store.is_remote)
        older.send(SIGSTOP, GROUP)
        was_training = f"step {self.steps}/" not in older.output
        with tempfile.TemporaryDirectory() as machine, run.launch(Path(machine)) as newer:
            newer.wait_for(lambda: _steps_done(newer) > (fault.steps or 0) or "Finished at" in newer.output)
            if "Finished at" not in newer.output:
                newer.send(SIGTERM, GROUP)
            if (status := newer.wait(SECONDS_TO_STOP)) not in (0, 143):
                self.tally.problem("wrong exits", f"{status} of the newer attempt:\n{newer.output[-SHOWN:]}")
        before = run.finished_files()
        older.send(SIGCONT, GROUP)
        status = _finish(older)
        if was_training and (status != 1 or "has taken over" not in older.output or "Traceback" in older.output):
            self.tally.problem("wrong exits", f"{status} of the older attempt:\n{older.output[-SHOWN:]}")
        if changed := [name for name, version in before.items() if (run.checkpoints.store / name).version() != version]:
            self.tally.problem("lost or changed files", f"an older attempt has touched {changed}")


class _ExportKilled(Exception):
    pass


def _is_saving(run: Run) -> bool:
    """Whether a checkpoint is on its way, as its staging folder shows."""
    staged = (
        (run.machine / "run", ".scratch-0/upload/ba*") if run.store.is_remote else (run.store.path, "*/.attempt-*/ba*")
    )
    with suppress(FileNotFoundError):
        return any(staged[0].glob(staged[1]))
    return False


def _steps_done(launch: Launch) -> int:
    """In this start of the command; -1 until training has begun."""
    output = launch.output
    return len(re.findall(r"^step \d+/", output, re.MULTILINE)) if " parameters, " in output else -1


def _follow(launch: Launch, until: str | None = None) -> None:
    """Wait for some output, or the exit. However long the run, only a time without a step is a hang."""
    while launch.is_running and not (until and until in launch.output):
        size = len(launch.output)
        launch.wait_for(lambda size=size: len(launch.output) > size or (until and until in launch.output))


def _finish(launch: Launch) -> int:
    _follow(launch)
    return launch.wait(SECONDS_TO_STOP)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--work", choices=WORK, default="pretraining", help="default: pretraining")
    parser.add_argument("--ranks", type=int, default=1, help="default: 1")
    parser.add_argument("--steps", type=int, default=150, help="the length of each run; default: 150")
    args = parser.parse_args()
    if not shutil.which("minio"):
        parser.error("minio is not on PATH. Install it with: micromamba install -c conda-forge minio-server")
    # So that the drill clears up when it is stopped, and so that its children do not inherit an ignored SIGINT.
    for number in (SIGINT, SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["PYTHONFAULTHANDLER"] = "1"  # a crash in native code then shows where each thread was
    warnings.filterwarnings("ignore", module="torch")
    dice = random.Random(args.seed)
    faults = deque(Fault.draw(dice, args.ranks) for _ in range(args.faults))
    with (
        tempfile.TemporaryDirectory() as folder,
        loopback.s3_server(Path(folder, "s3")) as endpoint,
        s3_proxy(endpoint) as proxy,
    ):
        settings = WORK[args.work](Path(folder, "corpus"))
        drill = Drill(args.ranks, args.steps, settings, Path(folder), proxy, faults)
        drill.run()
    drill.tally.show()
    return 1 if drill.tally.problems else 0


if __name__ == "__main__":
    sys.exit(main())
