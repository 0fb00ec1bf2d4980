"""What the training benchmarks share: the commands that start each trainer, and timing their steps."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Command, Measured, measure, output_of, start
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest
from data_tools.output.shards import read_tokens

STOPWATCH = ROOT / "benchmarks/stopwatch.py"
WITH_STOPWATCH = f"code_paths=[{STOPWATCH}]"
WITHOUT_EVAL_OR_SAVING = ["eval_loader=null", "eval_interval=null", "save_folder=null"]


@dataclass(frozen=True)
class Steps:
    seconds: list[float]  # of each step after the warm-up
    peak_bytes: int

    @classmethod
    def of(cls, run: Measured, warm_up: int) -> "Steps":
        steps = cls.read(run.output, warm_up)
        return cls(steps.seconds, steps.peak_bytes or run.peak_bytes)  # sampled, where the kernel keeps no mark

    @classmethod
    def read(cls, output: str, warm_up: int) -> "Steps":
        reading = json.loads(output.rpartition("\nstopwatch ")[2].partition("\n")[0])
        return cls(reading["seconds"][warm_up:], reading["peak_bytes"])

    @property
    def mean(self) -> float:
        return float(np.mean(self.seconds))

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


def take_turns(
    commands: dict[str, Command], cwd: Path, warm_up: int, steps_per_turn: int = 1, between: Callable[[], None] = list
) -> dict[str, Steps]:
    """Run trainers on the CPU, each for a few steps in turn, so that a shared machine's slow spells hit all alike."""
    with ExitStack() as stack:
        running, results = {}, {}
        while len(results) < len(commands):
            for name in (name for name in commands if name not in results):
                if name in running:
                    running[name][0].send_signal(signal.SIGCONT)
                else:
                    log = stack.enter_context(tempfile.TemporaryFile("w+"))
                    settings = {"STEPS_PER_TURN": str(steps_per_turn), "CUDA_VISIBLE_DEVICES": ""}
                    running[name] = start(commands[name], log, cwd, **settings), log
                    stack.callback(running[name][0].kill)
                event = os.waitid(os.P_PID, running[name][0].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                if event.si_code != os.CLD_STOPPED:
                    results[name] = Steps.read(output_of(*running[name]), warm_up)
            between()
    return {name: results[name] for name in commands}


def our_command(recipe: str, shards: Path, run_dir: Path, *overrides: str, root: Path = ROOT) -> Command:
    places = [f"variables.data_local={shards}", f"run_dir={run_dir}", "device=cpu"]
    return [sys.executable, root / "composer_lm/train.py", root / "recipes" / recipe, *places, *overrides]


def ours(recipe: str, shards: Path, run_dir: Path, *overrides: str) -> Measured:
    return measure(our_command(recipe, shards, run_dir, *overrides))


def plain_loop(*arguments: object) -> Command:
    return [sys.executable, STOPWATCH, ROOT / "benchmarks/plain_loop.py", *arguments]


def as_array(shards: Path, split: str) -> Path:
    """Save a split's ids as one flat array, for the trainers that do not read shards."""
    store, file = Store(str(shards)), shards.with_name(f"{shards.name}-{split}.npy")
    parts = [shard["tokens"] for shard in read_tokens(store, split, Manifest.read(store))]
    np.save(file, np.concatenate(parts).astype(np.int64))
    return file
