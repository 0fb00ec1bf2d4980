"""Signals. While a run trains, a signal only sets a flag; the ranks then agree to stop, and save."""

import math
import mmap
import multiprocessing
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from data_tools.common.errors import Failure

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
LIFELINE = "COMPOSER_LM_STOP_WITH_STDIN"  # set by a process that holds the other end, so that we do not outlive it
GRACE = 300  # seconds in which to save, once that end has closed
_run_is_listening = threading.Event()
_workers_are_needed = mmap.mmap(-1, 1)  # a flag that forked workers share with their rank


class Preempted(Failure):
    """The run was asked to stop, and has."""

    exit_status = 143
    prefix = "preempted"


@dataclass
class StopRequest:
    is_made: bool = False
    interrupts: int = 0

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.is_made = True
        self.interrupts += number == signal.SIGINT
        if self.interrupts > 1:
            raise KeyboardInterrupt


@contextmanager
def listening(request: StopRequest) -> Iterator[None]:
    """Take the stop signals from Composer, whose handler exits without saving."""
    is_main = threading.current_thread() is threading.main_thread()  # only that thread can have signals
    earlier = {number: signal.signal(number, request.handle) for number in STOP_SIGNALS if is_main}
    _run_is_listening.set()
    _workers_are_needed[0] = True
    try:
        yield
    finally:
        _workers_are_needed[0] = False
        for number, handler in earlier.items():
            signal.signal(number, handler)


def start_watchdog() -> None:
    """End this process at once on a signal before training begins, a second Ctrl-C, or the death of its launcher.

    It takes a thread, since Python's handlers do not run while the main one waits for another rank.
    """
    global _workers_are_needed
    _workers_are_needed = mmap.mmap(-1, 1)  # a forked rank would share the old one with the other ranks
    launcher = os.getppid() if "LOCAL_RANK" in os.environ else None
    lifelines = [0] if os.environ.pop(LIFELINE, None) else []
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # or one Ctrl-C would count for each worker
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        interrupts, deadline = 0, math.inf
        while launcher in (None, os.getppid()) and time.monotonic() < deadline:
            ready = select.select([reader, *lifelines], [], [], 0.2)[0]
            if lifelines and lifelines[0] in ready:  # nothing is ever written to it
                lifelines.clear()
                deadline = time.monotonic() + GRACE
                os.kill(os.getpid(), signal.SIGTERM)
            for number in os.read(reader, 64) if reader in ready else b"":
                interrupts += number == signal.SIGINT
                if interrupts > 1:
                    os._exit(130)
                if number in STOP_SIGNALS and not _run_is_listening.is_set():
                    os._exit(Preempted.exit_status)  # there is nothing to save yet
        os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()


@contextmanager
def held_back() -> Iterator[None]:
    """Workers forked within this get no stop signal until `leave_signals_to_the_rank` has made them safe from it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def leave_signals_to_the_rank(worker_id: int) -> None:
    """A signal to the process group must not kill the loader's workers while their rank ends its step and saves.

    After that they must obey again, since a process that exits sends them SIGTERM and waits for them.
    """

    def end_unless_needed(number: int, frame: FrameType | None) -> None:
        if not _workers_are_needed[0]:
            os._exit(0)

    def end_with_the_rank() -> None:
        # An orphan would hold its rank's sockets open, and a shard's lock for as long as it retries a download.
        rank = multiprocessing.parent_process()
        while rank and rank.pid == os.getppid():
            time.sleep(0.2)
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, end_unless_needed)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=end_with_the_rank, name="watchdog", daemon=True).start()
