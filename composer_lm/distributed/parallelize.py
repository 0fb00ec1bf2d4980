"""Preparing a model for its devices: precision, activation checkpointing, compiling and sharding, in that order."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from composer.distributed.activation_checkpointing import apply_ac, generate_composer_model_check_fn
from torch.distributed.fsdp import register_fsdp_forward_method

from composer_lm import compat
from composer_lm.distributed import sharding
from composer_lm.distributed.precision import Precision
from composer_lm.distributed.world import Layout
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def parallelize(
    job: Layout, task: Any, device: str, precision: Precision, recomputes: bool, fill: Callable[[Any], None] | None
) -> Iterator[dict[str, Any]]:
    """Composer shards the model as it builds the Trainer. So build that in this context, with the arguments it gives.

    `fill` gives a model that was built on the meta device its weights, once each rank holds only its own shard.
    """
    network, is_sharded = task.network, sharding.settings(job) is not None
    if fill and not is_sharded:
        fill(task)
    if precision is Precision.BF16:
        for parameter in network.parameters():  # and not the buffers, such as rotary frequencies
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(precision.weight_dtype)
    if recomputes:
        check = generate_composer_model_check_fn(task)
        apply_ac(task, activation_checkpointing=True, activation_cpu_offload=False, check_fn=check)
    if job.recipe.compile_config:
        compile_model(job, task)
    with sharding.offloading(job, device), compat.meta_init_by(fill) if fill and is_sharded else nullcontext():
        yield {
            "device": sharding.composer_device(job, device),
            "precision": precision.for_composer,
            "parallelism_config": sharding.parallelism(job),
            "ddp_sync_strategy": "single_auto_sync",
            "dist_timeout": job.recipe.dist_timeout,
        }
    for method in network.forward_methods:
        register_fsdp_forward_method(network, method)
    if device == "cpu":
        compat.fix_fsdp_on_cpu(task)


def compile_model(job: Layout, task: Any) -> None:
    """Only `forward` methods are replaced, so no module is wrapped and the weights keep their names."""
    assert job.recipe.compile_config
    settings, network = job.recipe.compile_config, task.network
    options = settings.model_dump()
    try:
        # The kernel runs inside the model's graph. It has no product to tune, and CUDA graphs cannot be nested.
        inner = {name: value for name, value in (settings.options or {}).items() if name != "triton.cudagraphs"}
        backend = "aot_eager" if settings.backend == "cudagraphs" else settings.backend
        task.compile_loss(backend=backend, options=inner or None)
        if not sharding.settings(job):
            _compile_forward(task, options)
            return
        # FSDP gathers weights between the blocks, outside any graph. The blocks share one.
        for block in filter(network.is_block, network.modules()):
            _compile_forward(block, options)
        _compile_forward(network, options | {"fullgraph": False})
    except RuntimeError as error:
        raise _refusal(job, error) from None


def _compile_forward(module: Any, options: dict[str, Any]) -> None:
    """Compile it for training alone. Evaluation has other shapes and no gradients, so it would be compiled anew."""
    eager, compiled = module.forward, torch.compile(module.forward, **options)

    @wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (compiled if module.training else eager)(*args, **kwargs)

    # Under FSDP, the compiler would trace this wrapper too, and make another graph of it for each block.
    module.forward = torch.compiler.disable(forward, recursive=False)


def check_cuda_graphs(job: Layout, device: str, microbatch: int) -> None:
    """A replayed CUDA graph overwrites the gradients that the microbatch before it left."""
    settings, rows = job.recipe.compile_config, job.device_batch_size
    if not (settings and settings.uses_cuda_graphs):
        return
    if device != "gpu":
        log.warning("compile_config asks for CUDA graphs, and there are none without a GPU. The rest is compiled.")
    elif microbatch < rows:
        raise job.recipe.place("compile_config").error(
            f"CUDA graphs cannot accumulate gradients, and a step has {math.ceil(rows / microbatch)} microbatches. "
            "Set compile_config={} or compile_config={mode: max-autotune-no-cudagraphs}, "
            f"or, if it fits, device_train_microbatch_size={rows}."
        )


@contextmanager
def explaining_compile_failures(job: Layout) -> Iterator[None]:
    """torch compiles at the first step, so that is when a missing C++ compiler or a forbidden graph break shows."""
    try:
        yield
    except RuntimeError as error:
        if job.recipe.compile_config and compat.is_compile_failure(error):
            raise _refusal(job, error) from None
        raise


def _refusal(job: Layout, error: RuntimeError) -> InputError:
    reason = " ".join(str(error).strip().partition("\n\n")[0].split()).rstrip(".")
    return job.recipe.place("compile_config").error(f"torch.compile failed: {reason}. Fix that, or set this to null.")
