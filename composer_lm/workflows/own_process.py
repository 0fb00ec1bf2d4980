"""Checking a recipe in a process of its own, so that the caller holds none of torch's memory while its trials run."""

import pickle
import subprocess
import sys
from collections.abc import Callable

from composer_lm.studies.process import raise_for_check
from data_tools.common.console import exit_status


def in_own_process(check: Callable[[], None]) -> None:
    """`check` must be picklable. An `InputError` there is raised here."""
    done = subprocess.run([sys.executable, "-m", __name__], input=pickle.dumps(check), capture_output=True)
    raise_for_check(done.returncode, done.stderr)


if __name__ == "__main__":
    sys.exit(exit_status(pickle.load(sys.stdin.buffer)))
