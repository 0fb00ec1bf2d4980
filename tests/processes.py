"""The training command as real processes: start it, signal any part of it, and see all of it end."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import runs

LAUNCHER = "launcher"  # without ranks, the one process
GROUP = "group"
PATIENCE = 180.0  # seconds, enough for a start on a busy machine
_PRELOADED = [
    "__main__",
    __name__,
    "composer_lm.cli",
    "composer_lm.training.lifecycle",
    "composer_lm.workflows.export",
    "botocore.session",
]


class Hang(AssertionError):
    pass


class Launch:
    """One start of the command, in a process group of its own. Leaving the `with` kills whatever is left of it."""

    def __init__(self, ranks, overrides, folder, command=None, **environment):
        self.ranks = ranks
        self._temporary = tempfile.TemporaryDirectory()  # also takes what killed processes leave in TMPDIR
        self._log = Path(self._temporary.name, "output")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*(command or [*runs.launcher(ranks), runs.TRAIN, runs.GPT]), *overrides],
                cwd=folder,
                env=os.environ | {"TMPDIR": self._temporary.name} | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @classmethod
    def forked(cls, overrides, folder):
        """One process, forked from a server that has imported the libraries, which takes longer than a tiny run."""
        self = cls.__new__(cls)
        self.ranks, self._temporary = 1, tempfile.TemporaryDirectory()
        self._log = Path(self._temporary.name, "output")
        self._log.touch()
        self._process = _Fork(overrides, folder, os.environ | {"TMPDIR": self._temporary.name}, self._log)
        self.wait_for(self._members)  # it has its own group
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._members():
            self.send(signal.SIGKILL, GROUP)
        self.wait()
        self._temporary.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def is_running(self):
        return self._process.poll() is None

    def send(self, number, target):
        """Signal LAUNCHER, GROUP, or the rank of that number as soon as it exists."""
        with suppress(ProcessLookupError):
            if target == GROUP:
                os.killpg(self._process.pid, number)
            elif target == LAUNCHER or self.ranks == 1:
                self._process.send_signal(number)
            elif pid := self.wait_for(lambda: self._rank(target)):
                os.kill(pid, number)

    def wait_for(self, condition):
        """The condition's value, once it holds or the command has exited."""
        self._poll(lambda: condition() or not self.is_running, PATIENCE, 0.01)
        return condition()

    def wait(self, patience=PATIENCE):
        """The exit status, once every rank and loader worker has ended too."""
        self._poll(lambda: not self.is_running and not self._members(), patience, 0.02)
        return self._process.returncode

    def _poll(self, condition, patience, pause):
        deadline = time.monotonic() + patience
        while not condition():
            if time.monotonic() > deadline:
                raise Hang(f"{len(self._members())} processes hang after {patience:.0f} s:\n{self.output[-3000:]}")
            time.sleep(pause)

    def _members(self):
        members = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == self._process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def _rank(self, rank):
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children():
                if child.environ().get("RANK") == str(rank):
                    return child.pid
        return None


class _Fork:
    """As much of `Popen` as a launch uses."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_train, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)


def _train(overrides, folder, environment, log):
    from composer_lm.cli import run

    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = None
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    run(["train", runs.GPT, *overrides])
