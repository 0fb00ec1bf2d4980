"""One clock for every trainer: it times each step, and at exit prints those times and the peak memory.

    python benchmarks/stopwatch.py SCRIPT [ARGUMENT ...]

composer-lm and LLM Foundry load it through `code_paths`. From one optimizer step's end to the next, everything counts:
loading, logging and callbacks too. The memory is the kernel's high-water mark of the process's resident pages.
With STEPS_PER_TURN set, the process stops itself after that many steps, until `training.take_turns` continues it.
"""

import atexit
import json
import os
import re
import runpy
import signal
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.optimizer: object = None
        self.steps_per_turn = int(os.environ.get("STEPS_PER_TURN", 0))
        self.started = time.perf_counter()

    def end_step(self, optimizer: object, *_: object) -> None:
        self.optimizer = self.optimizer or optimizer  # one optimizer may step others
        if optimizer is self.optimizer:
            self.seconds.append(time.perf_counter() - self.started)
            if self.steps_per_turn and len(self.seconds) % self.steps_per_turn == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            self.started = time.perf_counter()

    def report(self) -> None:
        match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        reading = {"seconds": self.seconds, "peak_bytes": 1024 * int(match[1]) if match else 0}
        print("\nstopwatch", json.dumps(reading), flush=True)


stopwatch = Stopwatch()
atexit.register(stopwatch.report)
register_optimizer_step_post_hook(stopwatch.end_step)

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
