"""`train --ranks N`: start the ranks of one machine, pass signals on, and wait for them however long they save."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import IO, TextIO

from composer_lm.distributed.forks import Forked
from composer_lm.distributed.signals import STOP_SIGNALS, Preempted
from composer_lm.distributed.world import World
from data_tools.common.errors import InputError

MOST_RANKS = 256
REPORT_FD = "COMPOSER_LM_REPORT_FD"
# Seconds from a rank's failure until the others are asked to stop, and until they are killed.
ASK_AFTER, KILL_AFTER = 2.0, 30.0
# A terminal sends these two to every process. The ranks get SIGTERM in their place, or one Ctrl-C would count twice.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGHUP)
_FORWARDED = {*STOP_SIGNALS, *_FROM_TERMINAL, signal.SIGUSR2, signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU}
_INTERRUPTED = 130
_SET_PARENT_DEATH_SIGNAL = 1

Command = Sequence[str] | Callable[[], int]  # a program and its arguments, or a function for forked processes
Process = subprocess.Popen[bytes] | Forked


@dataclass(frozen=True)
class _Ending:
    rank: int
    status: int
    message: str

    @property
    def is_consequence(self) -> bool:
        return "has lost contact with another" in self.message


@cache
def report_file() -> TextIO | None:
    """Where a rank of ours writes why it ends, so that the launcher prints that once. None in any other process."""
    number = os.environ.pop(REPORT_FD, None)
    return os.fdopen(int(number), "w", buffering=1, encoding="utf-8", errors="replace") if number else None


def launch(ranks: int, command: Command) -> int:
    """Run a command as that many ranks. Prints why they ended, unless they finished, and returns the exit status."""
    if "LOCAL_RANK" in os.environ or World.detect().size > 1:
        raise InputError("--ranks starts the ranks itself, but a launcher has started this one. Use one of the two.")
    if not 1 <= ranks <= MOST_RANKS:
        raise InputError(f"--ranks {ranks} is not possible on one machine. Give 1 to {MOST_RANKS}.")
    received: SimpleQueue[int] = SimpleQueue()
    with ExitStack() as stack:
        for number in _FORWARDED:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: received.put(got)))
        reports = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(ranks)]
        shared, processes = _shared_variables(ranks), list[Process]()
        for rank, report in enumerate(reports):
            processes.append(_start(command, shared, rank, report))
            stack.push(processes[-1].__exit__)
            stack.callback(processes[-1].kill)
        statuses = _wait(processes, received)
        if statuses is None:
            return _INTERRUPTED
        return _report([_ending(rank, status, reports[rank]) for rank, status in statuses.items() if status])


def _shared_variables(ranks: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "PYTHONUNBUFFERED": "1"}
    return defaults | dict(os.environ) | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "NODE_RANK": "0"}


def _start(command: Command, shared: dict[str, str], rank: int, report: IO[bytes]) -> Process:
    own = {"RANK": str(rank), "LOCAL_RANK": str(rank), REPORT_FD: str(report.fileno())}
    prepare = partial(_prepare_rank, os.getpid())
    if not callable(command):
        return subprocess.Popen(command, env=shared | own, pass_fds=[report.fileno()], preexec_fn=prepare)

    def as_rank() -> int:
        prepare()
        os.environ.update(shared | own)
        return command()

    return Forked(as_rank)


def _prepare_rank(launcher: int) -> None:
    """Ignore the terminal's signals and die with the launcher, until the rank's own handlers and watchdog start."""
    for number in _FROM_TERMINAL:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)


def _wait(processes: list[Process], received: SimpleQueue[int]) -> dict[int, int] | None:
    """The statuses of the ranks that did not have to be killed. None after a second Ctrl-C."""
    statuses: dict[int, int] = {}
    ended_at: dict[int, float] = {}
    interrupts, has_asked = 0, False

    def has_waited(seconds: float, harmless: tuple[int, ...]) -> bool:
        return any(time.monotonic() - ended_at[rank] > seconds for rank in statuses if statuses[rank] not in harmless)

    while len(statuses) < len(processes) and not has_waited(KILL_AFTER, (0, Preempted.exit_status)):
        if not has_asked and has_waited(ASK_AFTER, (0,)):
            received.put(signal.SIGTERM)
            has_asked = True
        while not received.empty():
            number = received.get()
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                return None
            for process in processes:
                process.send_signal(signal.SIGTERM if number in _FROM_TERMINAL else number)
        time.sleep(0.05)
        for rank, process in enumerate(processes):
            if rank not in statuses and (status := process.poll()) is not None:
                statuses[rank], ended_at[rank] = status, time.monotonic()
    return None if _INTERRUPTED in statuses.values() else dict(sorted(statuses.items()))


def _ending(rank: int, status: int, report: IO[bytes]) -> _Ending:
    report.seek(0)
    message = report.read().decode(errors="replace").strip()
    if status == Preempted.exit_status or -status in STOP_SIGNALS:  # the latter, before it had its handlers
        return _Ending(rank, Preempted.exit_status, message)
    if message:
        is_its_own = rank > 0 and status != InputError.exit_status
        return _Ending(rank, max(status, 1), f"On rank {rank}:\n{message}" if is_its_own else message)
    how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    why = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return _Ending(rank, 1, f"error: Rank {rank} {how}{why}. Run the same command to continue.")


def _report(endings: list[_Ending]) -> int:
    """Print each different error once, and leave out what only followed from one."""
    if not endings:
        return 0
    stops = [ending for ending in endings if ending.status == Preempted.exit_status]
    errors = [ending for ending in endings if ending not in stops and not ending.is_consequence]
    if stops and not errors:
        silent = f"{Preempted.prefix}: stopped with nothing new to save. Run the same command to continue."
        print(next((stop.message for stop in stops if stop.message), silent), file=sys.stderr)
        return Preempted.exit_status
    causes: dict[str, _Ending] = {}
    for ending in errors or endings:
        causes.setdefault(re.sub(r"^On rank \d+:\n|\d+", "", ending.message), ending)
    print(*(ending.message for ending in causes.values()), sep="\n", file=sys.stderr)
    return next(iter(causes.values())).status
