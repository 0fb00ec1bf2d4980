"""A sweep's or a ladder's runs as processes: start one, follow its metric, and stop it."""

import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import PIPE
from typing import BinaryIO, TypeVar

from composer_lm.checkpoints.run_folder import METRICS, RunFolder
from composer_lm.distributed.signals import GRACE, LIFELINE, Preempted, StopRequest
from data_tools.common.errors import Failure, InputError

T = TypeVar("T")

OUTPUT = "output.log"
_PATIENCE = GRACE + 10
_POLL = 0.1  # seconds


class Curve:
    """The values of one metric in a run's metrics.jsonl, as that grows."""

    def __init__(self, folder: Path, metric: str) -> None:
        self.path, self.metric = folder / METRICS, metric
        self.steps: list[int] = []
        self.values: list[float] = []
        self._file: BinaryIO | None = None

    def read_on(self) -> None:
        if not self.path.exists():
            return
        if not (self._file and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())):
            self.close()  # a run that resumes puts its checkpoint's copy in the file's place
            self._file, self.steps, self.values = self.path.open("rb"), [], []
        while (line := self._file.readline()).endswith(b"\n"):
            if self.metric in (row := json.loads(line)) and row["step"]:
                self.steps.append(row["step"])
                self.values.append(math.nan if row[self.metric] is None else row[self.metric])
        self._file.seek(-len(line), os.SEEK_CUR)  # half a line

    def close(self) -> None:
        if self._file:
            self._file.close()


class Child:
    """A process that the server has forked."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.returncode: int | None = None
        self.pid = self._receive()

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        """Its exit status, or None if it is still running after so many seconds."""
        if self.returncode is None and self._connection.poll(timeout):
            self.returncode = self._receive()
        return self.returncode

    def stop(self) -> None:
        """Ask it to save and exit. It is killed if that takes too long, or at a second Ctrl-C."""
        try:
            if self.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGTERM)
                self.wait(_PATIENCE)
        finally:
            if self.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.wait()

    def _receive(self) -> int:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self.returncode = 1
            raise Failure("The process that starts the runs has ended. Run the same command to continue.") from None


class ForkServer:
    """Starts one process after another, and pays for their imports once. They save and stop if this process dies."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-m", "composer_lm.cli.fork_server", str(theirs.fileno())]
        with theirs:
            self._server = subprocess.Popen(
                command,
                env=os.environ | {LIFELINE: "1"},
                stdin=PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def train(self, recipe: Path, overrides: Sequence[str], ranks: int, output: Path) -> Child:
        self._connection.send((output, [str(recipe), *overrides], ranks))
        return Child(self._connection)

    def call(self, check: Callable[[], T]) -> T:
        """The result of a picklable function that needs torch. An `InputError` there is raised here."""
        with tempfile.TemporaryDirectory() as scratch:
            output, result = Path(scratch, OUTPUT), Path(scratch, "result")
            self._connection.send((output, check, result))
            raise_for_check(Child(self._connection).wait() or 0, output.read_bytes())
            return pickle.loads(result.read_bytes())

    def close(self) -> None:
        with self._server, self._connection:
            self._server.kill()


@contextmanager
def training(
    recipe: Path, overrides: Sequence[str], ranks: int, folder: Path, server: ForkServer | None = None
) -> Iterator[Child]:
    """Start a run in its folder. It saves and stops when this context ends."""
    _wait_until_free(RunFolder(folder))
    with nullcontext(server) if server else closing(ForkServer()) as server:
        child = server.train(recipe, overrides, ranks, folder / OUTPUT)
        try:
            yield child
        finally:
            child.stop()


@dataclass(frozen=True)
class Runner:
    """Trains one recipe under various overrides, until it is asked to stop."""

    recipe: Path
    ranks: int
    server: ForkServer
    request: StopRequest

    def finish(
        self, name: str, overrides: Sequence[str], folder: Path, is_given_up: Callable[[], bool] = lambda: False
    ) -> str | None:
        """Train a run to its end, unless it is there already or is given up on the way. Returns why it failed."""
        if RunFolder(folder).read_summary().get("status") in ("finished", "stopped_early"):
            return None
        stopped = Preempted(f"stopped in {name}. Run the same command to continue.")
        if self.request.is_made:
            raise stopped
        with training(self.recipe, overrides, self.ranks, folder, self.server) as child:
            while child.wait(_POLL) is None and not self.request.is_made:
                if is_given_up():
                    return None
        status, cause = ending(child.returncode or 0, folder)
        if status and (self.request.is_made or status == Preempted.exit_status):
            raise stopped
        return cause if status else None


def raise_for_check(status: int, output: bytes) -> None:
    """Raise what a check in another process has printed, if it failed."""
    text = output.decode(errors="replace").strip()
    if status == InputError.exit_status:
        raise InputError(f"\n{text}".rpartition("\nerror: ")[2])
    if status:
        raise Failure(f"Checking the recipe failed, with exit status {status}:\n{text}")


def ending(status: int, folder: Path) -> tuple[int, str]:
    """A trial's exit status, and its last error."""
    output = (folder / OUTPUT).read_text(errors="replace")
    errors = re.findall(r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]+Error\b.*))", output, re.MULTILINE)
    silent = "it was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"exit status {status}"
    return status, "".join(errors[-1]) if errors else silent


def _wait_until_free(folder: RunFolder) -> None:
    """Wait for the run folder's lock, as the trial of a killed sweep may still be saving."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            with folder.lock():
                return
        except InputError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
