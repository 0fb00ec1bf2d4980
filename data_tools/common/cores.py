"""How many CPU cores this process may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use, which in a container or a job can be far fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return min(cores, _slurm_cores() or cores)


@contextmanager
def tokenizer_threads(count: int) -> Iterator[None]:
    """Limit the threads of the `tokenizers` library, which takes that setting from the environment alone."""
    settings = {"TOKENIZERS_PARALLELISM": str(count > 1).lower(), "RAYON_NUM_THREADS": str(count)}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def counts_by_node(text: str) -> list[int]:
    """Expand SLURM's notation for a count on each node: `8(x2),4` becomes [8, 8, 4]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def tasks_on_node() -> int:
    """How many tasks `srun` has started on this node. `usable_cores` is the share of one."""
    return _for_this_node("SLURM_STEP_TASKS_PER_NODE") or 1


def _slurm_cores() -> int | None:
    """This task's share according to SLURM, since not every cluster binds a job to its cores."""
    if "SLURM_STEP_TASKS_PER_NODE" in os.environ and (per_task := os.environ.get("SLURM_CPUS_PER_TASK")):
        return int(per_task)
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or _for_this_node("SLURM_JOB_CPUS_PER_NODE")
    return max(1, on_node // tasks_on_node()) if on_node else None


def _for_this_node(variable: str) -> int | None:
    counts = counts_by_node(os.environ.get(variable, ""))
    return next(iter(counts[int(os.environ.get("SLURM_NODEID", 0)) :]), None)
