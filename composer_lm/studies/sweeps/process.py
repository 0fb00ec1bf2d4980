"""One trial as a process: start it, follow its metric, and stop it."""

import json
import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import BinaryIO

from composer_lm.checkpoints.run_folder import METRICS, RunFolder
from composer_lm.distributed.signals import GRACE, LIFELINE
from composer_lm.distributed.world import train_command
from data_tools.common.errors import InputError

OUTPUT = "output.log"
_PATIENCE = GRACE + 10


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


@contextmanager
def training(recipe: Path, overrides: Sequence[str], ranks: int, folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a trial. Its ranks save and stop once their stdin closes: when this context ends, or this process dies."""
    _wait_until_free(RunFolder(folder))
    command, env = [*train_command(ranks), str(recipe), *overrides], os.environ | {LIFELINE: "1"}
    with (folder / OUTPUT).open("wb") as output:
        process = subprocess.Popen(command, env=env, stdin=PIPE, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with process:  # which reaps it
            assert process.stdin
            process.stdin.close()
            try:
                process.wait(_PATIENCE)
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(cause, KeyboardInterrupt):
                    raise


def ending(status: int, folder: Path) -> tuple[int, str]:
    """A trial's exit status, and its last error."""
    output = (folder / OUTPUT).read_text(errors="replace")
    errors = re.findall(r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]+Error\b.*))", output, re.MULTILINE)
    silent = "it was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"exit status {status}"
    return status, "".join(errors[-1]) if errors else silent


def _wait_until_free(folder: RunFolder) -> None:
    """The trial of a sweep that was killed may still be saving."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            with folder.lock():
                return
        except InputError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
