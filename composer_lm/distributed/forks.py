"""A forked copy of this process, which need not import anything again."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Self


class Forked:
    """A child that runs `work`, with the methods of `subprocess.Popen` that the launcher uses.

    `work` gives the exit status, or ends the process itself. As in a new program, no signal has a handler at first.
    """

    def __init__(self, work: Callable[[], int]) -> None:
        self.returncode: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.pid = os.fork()
        if not self.pid:
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if not self.pid:
            status = 1
            try:
                status = work()
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(status)

    def poll(self, waits: bool = False) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, 0 if waits else os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.poll(waits=True)
