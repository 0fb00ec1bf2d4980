"""Terminal output for every command, without secrets: the log on stderr, and a failure as a message and a status."""

import argparse
import errno
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn, TextIO

from data_tools.common.errors import Failure
from data_tools.common.secrets import without_secrets


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, whose many lines would bury the mistake."""
        self.exit(2, without_secrets(f"error: {message}\nSee: {self.prog} --help\n"))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + without_secrets(self.format(record)), file=sys.stderr)  # above any progress bar


def show_notes(level: int = logging.INFO) -> None:
    """Send the log of both our packages to stderr, and the traceback of whatever nothing catches."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda kind, error, trace: print_traceback(error)
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = lambda crash: print_traceback(crash.exc_value)
    for package in ("data_tools", "composer_lm"):
        logger = logging.getLogger(package)
        logger.handlers = [_StderrHandler()]
        logger.setLevel(level)
        logger.propagate = False


def print_traceback(error: BaseException | None, file: TextIO | None = None) -> None:
    if error and not isinstance(error, SystemExit):
        print(without_secrets("".join(traceback.format_exception(error))), end="", file=file or sys.stderr)


def exit_status(command: Callable[[], object], errors: TextIO | None = None) -> int:
    """Run a command and return its exit status. A `Failure` is printed without a traceback, by default to stderr."""
    try:
        command()
        sys.stdout.flush()
    except Failure as failure:
        print(without_secrets(f"{failure.prefix}: {failure}"), file=errors or sys.stderr)
        return failure.exit_status
    except BrokenPipeError:  # as under `| head`: the reader has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = f"error: {error}. Make room, then run the same command again."
        print(without_secrets(message), file=errors or sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
