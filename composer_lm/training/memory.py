"""The microbatch and activation checkpointing that fit a device's memory, and the advice for when nothing does."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from composer_lm.distributed import sharding
from composer_lm.models.network import Trainable
from composer_lm.training.job import Job
from composer_lm.training.memory_estimates import GpuPasses, activation_bytes, held_bytes, least_bytes
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

# On a CPU a fixed figure, so that the microbatch, and with it the rounding, is the same after a restart.
_CPU_ACTIVATION_BYTES = 1 << 30
# The share of a GPU that `auto` plans for. The rest is for CUDA and NCCL, fragmentation, and the estimate's error.
GPU_SHARE = 0.8
_USABLE = 0.98  # CUDA itself takes the rest
GIB = 1 << 30


@dataclass(frozen=True)
class MemoryPlan:
    microbatch: int
    recomputes: bool  # whether activation checkpointing is on
    state: int  # bytes of weights, gradients and the optimizer's state, and of any teacher
    activations: int  # the most that a microbatch adds to them
    capacity: int | None  # a GPU's

    @property
    def total(self) -> int:
        return self.state + self.activations

    @property
    def fits(self) -> bool | None:
        return self.total <= GPU_SHARE * self.capacity if self.capacity else None


def plan_memory(
    job: Job, network: Trainable, precision: str, gpu_memory: float | None, teacher: Trainable | None = None
) -> MemoryPlan:
    """Plan for a GPU of so many bytes, or else for a CPU. This settles whatever the recipe leaves to `auto`."""
    recipe, (rows, tokens) = job.recipe, job.device_batch_shape
    chosen = None if recipe.device_train_microbatch_size == "auto" else min(recipe.device_train_microbatch_size, rows)
    checkpointing = recipe.fsdp_config.activation_checkpointing if recipe.fsdp_config else False
    state = int(held_bytes(job, network, precision, teacher))
    if not gpu_memory:
        row = activation_bytes(job, network, precision) * tokens
        most = max(1, int(_CPU_ACTIVATION_BYTES / row))
        size = chosen or (equal_split(rows, most) if recipe.compile_config else _fewest_passes(rows, most))
        return MemoryPlan(size, checkpointing is True, state, int(row * size), None)

    passes = GpuPasses(job, network, precision)

    def planned(size: int, recomputes: bool) -> MemoryPlan:
        return MemoryPlan(size, recomputes, state, int(passes.peak(size, recomputes)), int(gpu_memory))

    # Recomputing costs a third more arithmetic, which no larger microbatch makes up for.
    recomputes = not planned(chosen or 1, False).fits if checkpointing == "auto" else bool(checkpointing)
    most = max((size for size in range(1, rows + 1) if planned(size, recomputes).fits), default=1)
    return planned(chosen or equal_split(rows, most), recomputes)


def equal_split(rows: int, most: int) -> int:
    """The largest microbatch of at most `most` rows that divides `rows`.

    If that is under half of what fits, it is the size that needs the fewest passes, though the last is then shorter.
    """
    divisor = max(size for size in range(1, min(most, rows) + 1) if rows % size == 0)
    return divisor if 2 * divisor >= _fewest_passes(rows, most) else _fewest_passes(rows, most)


def _fewest_passes(rows: int, most: int) -> int:
    return math.ceil(rows / math.ceil(rows / most))


def check_room(job: Job, network: Trainable, precision: str, plan: MemoryPlan) -> None:
    """Refuse a job that cannot fit whatever the microbatch, and warn of one that may not."""
    if not plan.capacity or plan.fits:
        return
    advice = f"the GPU has {plan.capacity / GIB:.1f}. Try, in this order:"
    if (least := least_bytes(job, network, precision)) > _USABLE * plan.capacity:
        raise InputError(
            f"The weights, the gradients and the optimizer's state alone take {least / GIB:.1f} GiB on each rank, and "
            f"{advice} {'; '.join(_state_savings(job, is_gpu=True))}."
        )
    if plan.total > plan.capacity:
        log.warning(f"This run needs about {plan.total / GIB:.1f} GiB, and {advice} {'; '.join(savings(job))}.")


def savings(job: Job, is_gpu: bool = True) -> Iterator[str]:
    """The settings that would save memory, cheapest first."""
    recipe, fsdp = job.recipe, job.recipe.fsdp_config
    if recipe.device_train_microbatch_size not in (1, "auto"):
        yield f"a smaller device_train_microbatch_size (it is {recipe.device_train_microbatch_size})"
    if recipe.eval_loader and recipe.device_eval_batch_size != 1:
        yield "a smaller device_eval_batch_size"
    if not (fsdp and fsdp.activation_checkpointing is True):
        yield "fsdp_config.activation_checkpointing=true"
    if not is_gpu and sharding.settings(job) and fsdp and fsdp.init_device != "meta":
        yield "fsdp_config.init_device=meta"
    yield from _state_savings(job, is_gpu)


def _state_savings(job: Job, is_gpu: bool) -> Iterator[str]:
    sharded = sharding.settings(job)
    if job.data_parallel.size > 1 and not (sharded and sharded.sharding_strategy == "FULL_SHARD"):
        yield "fsdp_config.sharding_strategy=FULL_SHARD"
    if is_gpu and job.recipe.precision != "bf16":
        yield "precision=bf16"
    if is_gpu and not (sharded and sharded.cpu_offload):
        yield "fsdp_config.cpu_offload=true"
    yield "a smaller model, or more ranks"
