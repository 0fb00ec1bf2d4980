"""The process behind `studies.process.ForkServer`. It imports torch and Composer once, and forks for each request."""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from composer_lm.cli import quieten_libraries, run
from composer_lm.distributed.forks import Forked
from composer_lm.distributed.launcher import launch
from composer_lm.distributed.signals import STOP_SIGNALS
from composer_lm.distributed.world import keep_freed_memory, train_command
from composer_lm.workflows.own_process import in_own_process
from data_tools.common.console import exit_status

_NEEDED = ("composer_lm.training.lifecycle", "composer_lm.workflows.fit", "composer_lm.models.gpt.network")


def serve(connection: Connection) -> None:
    """Answer each request with the id of the process that does it, and then with its exit status."""
    quieten_libraries()
    keep_freed_memory()
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the usual check starts CUDA, which no fork survives
    gc.disable()
    for name in _NEEDED:
        import_module(name)
    gc.freeze()
    gc.enable()
    for number in STOP_SIGNALS:  # a scheduler signals every process, and a run's ending must still be reported
        signal.signal(number, lambda *_: None)
    while True:
        with Forked(partial(_answer, connection, connection.recv_bytes())) as child:
            connection.send(child.pid)
        connection.send(child.returncode)


def _answer(connection: Connection, request: bytes) -> int:
    from composer_lm.compat import can_run_after_fork

    connection.close()
    os.setsid()
    output, work, argument = pickle.loads(request)
    with output.open("wb") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if callable(work):
        return exit_status(partial(_call if can_run_after_fork() else _call_apart, work, argument))
    if not can_run_after_fork():
        os.execv(sys.executable, [*train_command(argument), *work])
    train = partial(run, ["train", *work])
    return launch(argument, train) if argument > 1 else train()


def _call(function: Callable[[], Any], result: Path) -> None:
    result.write_bytes(pickle.dumps(function()))


def _call_apart(function: Callable[[], Any], result: Path) -> None:
    in_own_process(partial(import_module("composer_lm.cli.fork_server")._call, function, result))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # its client has ended
        os._exit(0)
