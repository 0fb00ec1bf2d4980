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

import psutil

from data_tools.common.cores import usable_cores
from tests import loopback

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int  # of the process and all its children together, with shared pages counted once
    output: str


def measure(command: list[object], cwd: Path | None = None, **environment: str) -> Measured:
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        settings = os.environ | loopback.ENVIRONMENT | environment
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=settings, stdout=log, stderr=subprocess.STDOUT)
        tree = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (tree, *tree.children(recursive=True))))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    return Measured(seconds, peak, output)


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
