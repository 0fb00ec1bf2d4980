"""This process's place among the ranks, and its share of the machine."""

import ctypes
import math
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from composer_lm.distributed.platforms import sagemaker, slurm
from composer_lm.distributed.platforms.placement import Placement
from composer_lm.recipe.schema import Recipe
from data_tools.common.cores import tasks_on_node, usable_cores
from data_tools.common.errors import InputError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def detect(cls) -> "World":
        """Read what Composer's launcher and torchrun both set, or without a launcher what the platform does."""
        if placed := _placement():
            counts = placed.ranks_by_node
            rank = sum(counts[: placed.node]) + placed.local_rank  # node by node, however the tasks were dealt out
            return cls(rank, sum(counts), placed.local_rank, counts[placed.node])
        size = int(os.environ.get("WORLD_SIZE", 1))
        rank = int(os.environ.get("RANK", 0))
        return cls(rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size)))

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    @property
    def node(self) -> int:
        return self.rank // self.local_size


@dataclass(frozen=True)
class Layout:
    """A recipe, and the ranks that run it."""

    recipe: Recipe
    world: World

    @property
    def data_parallel(self) -> World:
        """The ranks among which a batch is split. Without tensor or context parallelism, that is all of them."""
        return self.world

    @property
    def first_device_batch_size(self) -> int:
        """The rows that one rank trains on in a step, before any phase."""
        return math.ceil(self.recipe.global_train_batch_size / self.data_parallel.size)

    @property
    def device_batch_size(self) -> int:
        """The most rows that one rank trains on in a step."""
        return math.ceil(max(self.recipe.batch_sizes.values()) / self.data_parallel.size)


def _placement() -> Placement | None:
    return None if "RANK" in os.environ else slurm.placement() or sagemaker.placement()


def join_world() -> World:
    """Set every variable that Composer and torch need to find the other ranks. They read some at import."""
    world, placed = World.detect(), _placement()
    if sagemaker.is_here():
        sagemaker.prepare_network(world.local_size)
    if world.size == 1 and "WORLD_SIZE" not in os.environ:
        return world
    if world.size > 1 and not placed and "RANK" not in os.environ:
        raise InputError(
            f"WORLD_SIZE is {world.size}, but nothing has given this process a RANK, so the others would never come. "
            "Start it with composer, torchrun or srun, or unset WORLD_SIZE."
        )
    is_even = not world.size % world.local_size and world.rank % world.local_size == world.local_rank
    if not is_even or (placed and len(set(placed.ranks_by_node)) > 1):
        raise InputError(
            f"The {world.size} ranks are not spread evenly over the nodes: this one has {world.local_size}. "
            "Give each node the same number, with the launcher's option or SLURM's --ntasks-per-node."
        )
    ranks = {"RANK": world.rank, "WORLD_SIZE": world.size, "NODE_RANK": world.node}
    ranks |= {"LOCAL_RANK": world.local_rank, "LOCAL_WORLD_SIZE": world.local_size}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    if placed:
        os.environ.setdefault("MASTER_ADDR", placed.address)
        os.environ.setdefault("MASTER_PORT", str(placed.port))
    return world


def threads_per_rank(world: World) -> int:
    """A rank's share of the cores. By default every rank would start a thread for each core."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    sharers = max(1, world.local_size // tasks_on_node())
    return int(chosen) if chosen.isdigit() and int(chosen) else max(1, usable_cores() // sharers)


def keep_freed_memory() -> None:
    """glibc hands each large block back to the kernel, so every step would fault the same pages in again.

    Beside a GPU, it would only keep the host's copy of a model that has moved there.
    """
    if platform.libc_ver()[0] == "glibc" and not os.path.exists("/dev/nvidiactl"):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages


def train_command(ranks: int) -> list[str]:
    """The command that trains on this many ranks of this machine. The recipe and its overrides follow it."""
    return [sys.executable, str(Path(__file__).parents[1] / "train.py"), *([f"--ranks={ranks}"] if ranks > 1 else [])]
