"""A run that is started again and again with one command, and interrupted at exact points."""

import shutil
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

from composer_lm.checkpoints.store import CheckpointStore
from data_tools.common.storage import Store
from tests import runs
from tests.processes import GROUP, Launch
from tests.proxy import CUT

# Epochs end at steps 7, 14 and 21. Every fifth step is evaluated and saved.
SETTINGS = ["model.dropout=0.1", "train_loader.num_workers=2", "eval_loader.num_workers=1", "max_duration=25ba"]
TRIPWIRE = [f"code_paths=[{Path(__file__).with_name('tripwire.py')}]", "callbacks.tripwire={}"]
SECONDS_TO_STOP = 60


class Victim:
    """An `event` at `step` is one that Composer sends when that many steps are done."""

    def __init__(self, ranks, shards, folder, *overrides, save_folder=None, command=None):
        self.command = command
        self.ranks = ranks
        self.folder = folder / "machine"
        self.run_dir = self.folder / "run"
        self.shelf = CheckpointStore(Store(save_folder or str(self.run_dir / "checkpoints")))
        self.overrides = runs.tiny(shards, "run", *SETTINGS, *TRIPWIRE, f"save_folder={self.shelf.store}", *overrides)

    def preempt(self, number, target, event, step, *, saves):
        with self._held(event, step) as launch:
            launch.send(number, target)
            assert launch.wait(SECONDS_TO_STOP) == 143, launch.output
            assert launch.output.count("and saved. Run the same command") == 1, launch.output
        assert runs.summary(self.run_dir)["status"] == "preempted"
        assert self.shelf.complete()[-1] == saves

    def kill(self, target, event, step):
        """The run is held for good, so whatever the kill does not reach must end of itself."""
        with self._held(event, step, TRIPWIRE_STICKS="1") as launch:
            launch.send(signal.SIGKILL, target)
            assert launch.wait(SECONDS_TO_STOP) != 0

    def kill_during_upload(self, target, proxy, path_part):
        arrived, killed = threading.Event(), threading.Event()

        def stall(method, path):
            if method != "PUT" or path_part not in path:
                return None
            arrived.set()
            killed.wait()
            return CUT

        proxy.rule = stall
        try:
            with self._launch() as launch:
                assert launch.wait_for(arrived.is_set), launch.output
                launch.send(signal.SIGKILL, target)
                assert launch.wait(SECONDS_TO_STOP) != 0
        finally:
            proxy.heal()
            killed.set()

    def press_ctrl_c_twice(self, event, step):
        with self._held(event, step, TRIPWIRE_STICKS="1") as launch:
            launch.send(signal.SIGINT, GROUP)
            assert launch.wait_for((self.folder / "asked").exists), launch.output
            assert launch.is_running
            launch.send(signal.SIGINT, GROUP)
            assert launch.wait(SECONDS_TO_STOP) == 130, launch.output

    def move_to_an_empty_machine(self):
        shutil.rmtree(self.folder)

    def finish(self, *, like, resumed_from):
        with self._launch() as launch:
            assert launch.wait() == 0, launch.output
        runs.assert_same_run(self.run_dir, like)
        summary = runs.summary(self.run_dir)
        assert (summary["status"], summary["resumed_from"]) == ("finished", resumed_from)
        assert list(self.shelf.folders()) == ["ba20", "ba25"]
        assert not list(self.run_dir.glob("checkpoints/.attempt*"))

    def _launch(self, **environment):
        self.folder.mkdir(exist_ok=True)
        for mark in ("held", "asked"):
            (self.folder / mark).unlink(missing_ok=True)
        return Launch(self.ranks, self.overrides, self.folder, self.command, **environment)

    @contextmanager
    def _held(self, event, step, **environment):
        with self._launch(TRIPWIRE=f"{event} {step}", **environment) as launch:
            assert launch.wait_for((self.folder / "held").exists), launch.output
            yield launch
