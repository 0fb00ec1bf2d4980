"""What the benchmarks share: timing a whole process, and each peer in an environment of its own."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from data_tools.common.cores import usable_cores
from tests import loopback

ROOT = Path(__file__).resolve().parents[1]
Command = list[object]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int  # of the process and all its children together, with shared pages counted once
    output: str


def start(command: Command, log: IO[str], cwd: Path | None, **environment: str) -> subprocess.Popen[bytes]:
    settings = os.environ | loopback.ENVIRONMENT | environment
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=settings, stdout=log, stderr=subprocess.STDOUT)


def output_of(process: subprocess.Popen[bytes], log: IO[str]) -> str:
    """Ends the benchmark if the process has failed."""
    status = process.wait()
    log.seek(0)
    if status:
        sys.exit(f"{process.args} failed:\n{log.read()[-3000:]}")
    return log.read()


def measure(command: Command, cwd: Path | None = None, **environment: str) -> Measured:
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = start(command, log, cwd, **environment)
        tree = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (tree, *tree.children(recursive=True))))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        return Measured(time.perf_counter() - started, peak, output_of(process, log))


def peer_environment(name: str, program: str, packages: list[str]) -> Path:
    """The `bin` folder of a peer's environment, which is made on first use. FOUNDRY_VENV, or the like, moves it."""
    venv = Path(os.environ.get(f"{name.upper().replace('-', '_')}_VENV", ROOT / f".venv-{name}"))
    if not (venv / "bin" / program).exists():
        uv = Path(sys.executable).with_name("uv")
        subprocess.run([uv, "venv", "--clear", "--python", sys.executable, venv], check=True)
        subprocess.run([uv, "pip", "install", "--compile-bytecode", "--python", venv, *packages], check=True)
    return venv / "bin"


def foundry_environment() -> Path:
    """It does not import with a later setuptools."""
    return peer_environment("foundry", "llmfoundry", ["llm-foundry==0.22.0", "setuptools<81"])


def hardware() -> str:
    name = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{usable_cores()} cores of {name}"
