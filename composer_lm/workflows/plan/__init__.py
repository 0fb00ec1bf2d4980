"""`plan`: what a recipe would do, from the arithmetic and the checks that `train` itself uses."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from composer_lm.data.foundry.untokenized import untokenized_bytes
from composer_lm.distributed.world import World
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.loading.hf_format import ADAPTER_CONFIG, is_hf_format
from composer_lm.models.loading.trained import load_model
from composer_lm.recipe.durations import Duration, Interval, Period, Steps, WallTime, parse
from composer_lm.recipe.loading import load_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.tasks.choice import POST_TRAINING
from composer_lm.training.job import Job
from composer_lm.training.run_order import RunOrder
from composer_lm.workflows.plan.absent_data import absent_shards, assumed_job, job_on_text, without_text_evaluation
from data_tools.common.errors import InputError
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import is_url

if TYPE_CHECKING:
    from composer_lm.models.network import Trainable

GIB = 1 << 30
_USUAL_GPU = 80  # GiB
_USUAL_NODE = 8  # ranks


def plan(
    path: str | Path,
    overrides: Sequence[str] = (),
    *,
    world_size: int = 1,
    gpu_memory: float | None = None,
    seq_len: int | None = None,
    vocab_size: int | None = None,
    data_tokens: int | None = None,
) -> dict[str, Any]:
    """`gpu_memory` is in GiB. The last three stand in for shards that have not been made yet."""
    recipe, assumptions = load_recipe(path, overrides), []
    world = World(size=world_size, local_size=world_size if world_size % _USUAL_NODE else _USUAL_NODE)
    if gpu_memory and recipe.device == "cpu":
        raise recipe.place("device").error("a run on a CPU uses no GPU. Set device=auto, or leave --gpu-memory out.")
    if text_bytes := untokenized_bytes(recipe.train_loader.dataset, recipe):
        job, assumed = job_on_text(recipe, world, text_bytes, seq_len, vocab_size, data_tokens)
        assumptions.append(f"The shards' {text_bytes:,} bytes of text are not tokenized yet, so this takes {assumed}.")
    elif absent := absent_shards(recipe.train_loader.dataset):
        job, assumed = assumed_job(recipe, world, seq_len, vocab_size, data_tokens)
        assumptions.append(f"There are no shards at {absent}, so this takes {assumed}.")
    elif seq_len or vocab_size or data_tokens:
        raise InputError("The recipe's shards have their own sizes. Leave out --seq-len, --vocab-size, --data-tokens.")
    else:
        job = replace(Job.prepare(without_text_evaluation(recipe), world), recipe=recipe)
        _ = recipe.tokenizer and job.tokenizer  # refused if it is not the shards' own
    if recipe.train_loader.dataset.streams and not job.train.names:
        assumptions.append("The streams count as one dataset, so their shares are neither shown nor checked.")
    if "seq_length_warmup" in recipe.algorithms:
        assumptions.append("Tokens and FLOPs count whole rows. With seq_length_warmup the run takes fewer.")
    if job.task.name in POST_TRAINING:
        assumptions.append(
            f"Tokens and FLOPs count the shards' whole rows. '{job.task.name}' trains on answers of their own lengths, "
            "and makes further passes without gradients."
        )
    from composer_lm.models.network import weights_in
    from composer_lm.training.components import check_job

    (_, network), clock = check_job(job), job.clock
    total = sum(weights_in(*named) for named in network.named_parameters())
    trainable = sum(p.numel() for p in network.parameters() if p.requires_grad)
    tokens, flops = clock.tokens(job.last_step), network.flops_per_token(clock.seq_len)
    rows = tokens / job.train.first.manifest.seq_len  # as the shards hold them
    planned = {
        "recipe": job.resolved_recipe(),
        "parameters": total,
        "trainable_parameters": trainable,
        "frozen_parameters": total - trainable,
        "steps": job.last_step,
        "tokens": tokens,
        "steps_per_epoch": clock.steps_per_epoch,
        "passes": rows / sum(source.rows for source in job.train.sources),
        **_by_stream(job),
        "phases": _phases(job),
        "flops_per_token": flops,
        "flops": flops * tokens,
        "durations": dict(_durations(job)),
        **_on_devices(job, network, gpu_memory, assumptions),
        "assumptions": assumptions,
    }
    return without_secrets(planned)


def _by_stream(job: Job) -> dict[str, Any]:
    order, names = RunOrder.fresh(job).order, job.train.names
    tokens = [rows * job.clock.seq_len for rows in order.trained(job.last_step)]
    return {
        "passes_by_stream": dict(zip(names, order.passes(job.last_step), strict=False)),
        "tokens_by_stream": dict(zip(names, tokens, strict=False)),
    }


def _phases(job: Job) -> list[dict[str, Any]]:
    """The run's start, and then each phase. Nothing if it has none."""
    ends = [*(stage.after_step for stage in job.stages[1:]), job.clock.total_steps]
    return [
        {
            "first_step": stage.after_step + 1,
            "last_step": end,
            "tokens": job.clock.tokens(end) - job.clock.tokens(stage.after_step),
            "global_train_batch_size": stage.batch_size,
            "lr_scale": stage.lr_scale,
            "streams": dict(zip(job.train.names, map(float, stage.shares), strict=False)),
        }
        for stage, end in zip(job.stages, ends, strict=True)
        if len(job.stages) > 1
    ]


def _on_devices(job: Job, network: "Trainable", gpu_memory: float | None, assumptions: list[str]) -> dict[str, Any]:
    import torch

    from composer_lm.distributed import devices, sharding
    from composer_lm.distributed.parallelize import check_cuda_graphs
    from composer_lm.distributed.precision import choose_precision
    from composer_lm.training import memory

    recipe, clock, fsdp = job.recipe, job.clock, sharding.settings(job)
    wants_gpu = recipe.device == "gpu" or (recipe.device == "auto" and recipe.precision.startswith("amp_"))
    if gpu_memory := gpu_memory or (_USUAL_GPU if wants_gpu and not torch.cuda.is_available() else None):
        assumptions.append(f"Each rank has a GPU with bf16 and {gpu_memory:g} GiB (--gpu-memory).")
    device = "gpu" if gpu_memory else devices.choose_device(recipe, job.world.size)
    if device == "cpu" and recipe.device == "auto":
        assumptions.append("The ranks run on CPUs, as this machine has no GPU. To plan for GPUs, give --gpu-memory.")
    if fsdp and fsdp.sharding_strategy == "HYBRID_SHARD" and not fsdp.data_parallel_shard_degree:
        assumptions.append(f"A node has {job.world.local_size} ranks (fsdp_config.data_parallel_shard_degree).")
    is_ours = recipe.component("optimizer").is_built_in
    assumptions.append(f"Memory is an estimate{'' if is_ours else ', for an optimizer with two moments'}.")
    capacity = int(gpu_memory * GIB) if gpu_memory else devices.gpu_bytes() if device == "gpu" else None
    precision = choose_precision(recipe, device, assume_bf16=bool(gpu_memory))
    planned = memory.plan_memory(job, network, precision, capacity, _teacher(job, assumptions))
    rows = job.first_device_batch_size
    check_cuda_graphs(job, device, planned.microbatch)
    return {
        "world_size": job.world.size,
        "device": device,
        "precision": precision,
        "sharding": fsdp.sharding_strategy if fsdp else "DDP" if job.data_parallel.size > 1 else None,
        "activation_checkpointing": planned.recomputes,
        "batch": {
            "rows": clock.batch_size,
            "seq_len": clock.seq_len,
            "tokens": clock.tokens(1),
            "rows_per_rank": rows,
            "microbatch": min(rows, planned.microbatch),
            "microbatches": math.ceil(rows / planned.microbatch),
        },
        "memory": {key: getattr(planned, key) for key in ("state", "activations", "total", "capacity", "fits")},
    }


def _teacher(job: Job, assumptions: list[str]) -> "Trainable | None":
    """The teacher, if it exists yet. Only its size counts, so a model on the hub is built without its weights."""
    import torch

    if not job.recipe.distillation:
        return None
    name, is_trusted = job.recipe.distillation.teacher, bool(job.model_options.get("trust_remote_code"))
    try:
        if not is_hf_format(name) or is_url(name) or Path(name, ADAPTER_CONFIG).exists():
            return load_model(name, trust_remote_code=is_trusted).network
        description = HFCausalConfig(
            pretrained_model_name_or_path=name,
            trust_remote_code=is_trusted,
            vocab_size=job.train.first.manifest.tokenizer.vocab_size,
            max_seq_len=job.clock.seq_len,
        )
        with torch.device("meta"):
            return description.build()
    except InputError as error:
        assumptions.append(f"The teacher's weights are left out of the memory. {error}")
        return None


def _durations(job: Job) -> Iterator[tuple[str, dict[str, Any]]]:
    from composer_lm.optim.schedules import placed_durations

    clock, placed = job.clock, placed_durations(job.recipe.component("scheduler"), job.clock)
    starts = {f"phases.{n}.start": stage.after_step for n, stage in enumerate(job.stages[1:])}
    for key, value in _written_durations(job.recipe):
        written = f"{value}ba" if isinstance(value, int) else str(value)
        amount, unit = parse(written)
        if unit == "sec":
            yield key, {"written": written, "seconds": float(amount)}
        else:
            option = key.removeprefix("scheduler.")
            steps, rows = clock.steps(placed.get(option, written)), clock.rows_in(written)
            steps = starts.get(key, steps)
            tokens = rows * clock.seq_len if rows and option in placed else clock.tokens(steps)
            yield key, {"written": written, "steps": steps, "tokens": tokens}


def _written_durations(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    """Find the durations by their types, defaults included: a prompt may well read `5s`."""
    hints = get_type_hints(Recipe, include_extras=True)
    found = {key: value for key, value in recipe if _is_duration(hints[key])}
    found |= {f"phases.{n}.start": phase.start for n, phase in enumerate(recipe.phases)}
    for component in recipe.all_components():
        for name, parameter in inspect.signature(component.registry.load(component.name)).parameters.items():
            key, value = (component.place / name).key, component.options.get(name, parameter.default)
            if key == "algorithms.seq_length_warmup.duration":  # a bare fraction, as in Composer
                found[key] = f"{value}dur"
            elif _is_duration(parameter.annotation) and value is not parameter.empty:
                found |= {f"{key}.{n}": item for n, item in enumerate(value)} if type(value) is list else {key: value}
    return ((key, value) for key, value in found.items() if value is not None)


def _is_duration(hint: Any) -> bool:
    if isinstance(hint, str):  # from a module that postpones its annotations
        return bool({"Time", "Steps", "Period", "Duration", "Interval"} & set(re.findall(r"\w+", hint)))
    is_time = hint in (Steps, Period, Duration, Interval, WallTime) or getattr(hint, "__name__", None) == "Time"
    return is_time or any(_is_duration(part) for part in get_args(hint) if not isinstance(part, str))
