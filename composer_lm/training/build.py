"""A job -> a Composer Trainer. This is the only place that builds one."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from composer import Callback, Trainer
from composer.loggers import LoggerDestination

from composer_lm import compat, registry
from composer_lm.algorithms.clipping import GradientNorm
from composer_lm.algorithms.skip_step import SkipStep
from composer_lm.callbacks.divergence import FiniteLoss
from composer_lm.callbacks.monitor import BestSteps
from composer_lm.callbacks.preemption import Preemption
from composer_lm.callbacks.reseed import Reseed
from composer_lm.callbacks.rewind import Rewind
from composer_lm.callbacks.scalars import ModuleScalars
from composer_lm.callbacks.streams import StreamMetrics
from composer_lm.callbacks.throughput import Throughput, peak_flops
from composer_lm.callbacks.trace import Trace
from composer_lm.callbacks.unscored import UnscoredSteps
from composer_lm.checkpoints.manager import CheckpointManager
from composer_lm.distributed import sharding
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.devices import gpu_bytes
from composer_lm.distributed.parallelize import check_cuda_graphs, parallelize
from composer_lm.distributed.precision import Precision, Tf32, choose_precision
from composer_lm.loggers.progress import Progress
from composer_lm.loggers.recorder import Recorder
from composer_lm.models.network import Trainable
from composer_lm.models.ops.matmul import has_native_bf16, use_faster_linear_layers
from composer_lm.optim.groups import describe_parameters
from composer_lm.optim.muon import Muon
from composer_lm.optim.schedules import LearningRate
from composer_lm.recipe.durations import Every
from composer_lm.tasks.task import Task
from composer_lm.training import dataloaders, memory
from composer_lm.training.components import Components, build_components, build_optimizer
from composer_lm.training.data_checks import warn_of_the_tokens
from composer_lm.training.evaluation import Evaluation
from composer_lm.training.job import Job
from composer_lm.training.network import build_task, load_teacher
from composer_lm.training.out_of_memory import ShrinkingMicrobatch, may_shrink
from composer_lm.training.resume import Restore, Start
from composer_lm.training.rewinding import Rewinder
from composer_lm.training.run_order import RunOrder
from composer_lm.training.saving import Checkpointer
from composer_lm.training.task_run import TaskRun, TaskState
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

# The order in which the trainer's own callbacks get each event. The recipe's callbacks come between the two tuples.
BEFORE_THE_RECIPES: tuple[type, ...] = (
    sharding.HybridMesh,
    sharding.LateReduction,
    sharding.UnusedParameters,
    Tf32,
    Trace,
    dataloaders.CloseLoaders,
    Evaluation,  # makes the metrics that `Restore` fills
    Restore,
    Reseed,
    dataloaders.FollowLoaders,
    ShrinkingMicrobatch,
    LearningRate,
    Throughput,  # so that it does not time the recipe's callbacks
    FiniteLoss,  # so that no callback acts on a step that has diverged
    UnscoredSteps,
    StreamMetrics,
    ModuleScalars,
    TaskRun,
    TaskState,
)
AFTER_THE_RECIPES: tuple[type, ...] = (
    BestSteps,
    LoggerDestination,
    Checkpointer,  # saves what all the others have done
    Preemption,  # leaves the loop, so no callback may come after it
)


@dataclass(frozen=True)
class TrainerParts:
    """The Trainer, and those of its parts that a run calls itself."""

    trainer: Trainer
    recorder: Recorder
    checkpointer: Checkpointer | None
    recomputes: bool = False  # whether activation checkpointing is on
    rewinder: Rewinder | None = None
    task_run: TaskRun | None = None


def build_trainer(
    job: Job,
    device: str,
    checkpoints: CheckpointManager,
    start: Start,
    preemption: Preemption,
    components: Components | None = None,
) -> TrainerParts:
    recipe, clock, ranks = job.recipe, job.clock, checkpoints.ranks
    precision = choose_precision(recipe, device)
    components = components or build_components(job, device)
    _warn_of_the_device(job, device, precision)
    if job.world.rank == 0:
        warn_of_the_tokens(job)
    recorder = _recorder(job, components)
    preemption.flush_log = recorder.flush

    teacher = load_teacher(job, precision)
    task, fill = build_task(job, start, ranks, device, precision, teacher, recorder.notes)
    network, kept_step = task.network, components.kept_step
    if device == "cpu" and not recipe.compile_config:
        use_faster_linear_layers(network)
    plan = _memory_plan(job, ranks, device, precision, network, teacher)

    reseed = Reseed(recipe.seed, job.data_parallel.rank)
    shrinking = (
        ShrinkingMicrobatch(job, ranks, reseed, plan.microbatch, preemption.before_pass)
        if may_shrink(job, device)
        else None
    )
    order = start.order or RunOrder.fresh(job)
    recorder.summary |= order.summary()
    checkpointer = Checkpointer(job, checkpoints, recorder, network, kept_step, order) if checkpoints.saved else None
    evaluation = Evaluation(job, components.evaluators, task)
    largest_batch = max(recipe.batch_sizes.values())
    train = dataloaders.batch_loader(job, recipe.train_loader, job.train, largest_batch, device, order=order.order)
    eval_rows = min(plan.microbatch, job.first_device_batch_size)  # whatever phases are added
    task_run = TaskRun(job, task, order.order, partial(preemption.leave_if_asked, during_eval=False))
    has_norm = any(isinstance(algorithm, GradientNorm) for algorithm in components.algorithms)
    split = dataloaders.equal_microbatches if recipe.compile_config else dataloaders.counted_microbatches
    unused = sharding.UnusedParameters(ranks) if sharding.settings(job) else None

    with parallelize(job, task, device, precision, plan.recomputes, fill) as placement:
        optimizer = build_optimizer(job, task, start.state.record if start.state else None)
        for line in describe_parameters(task, optimizer, recipe.optimizer["name"]):
            log.info(line)
        if isinstance(optimizer, Muon) and job.data_parallel.size > 1:
            optimizer.replicas = torch.distributed.group.WORLD
        own_callbacks = [
            *sharding.callbacks(job),
            Tf32(recipe.tf32) if device == "gpu" else None,
            Trace(recipe.profiler, job.folder.path / "traces", job.world.rank) if recipe.profiler else None,
            dataloaders.CloseLoaders(),
            dataloaders.FollowLoaders(job),
            Restore(checkpoints, start, own_only=[components.best, *recorder.listeners, shrinking]),
            LearningRate(optimizer, components.scheduler, clock, [(s.after_step, s.lr_scale) for s in job.stages]),
            _throughput(job, network, device, precision),
            FiniteLoss(),
            UnscoredSteps(ranks, recorder.forget),
            _stream_metrics(job, task, order),
            ModuleScalars(ranks),
            TaskState(task) if task.saved_state is not None else None,
            *(task_run, unused, reseed, shrinking, evaluation, components.best, checkpointer, preemption),
            *recorder.listeners,  # as callbacks they get every event, and from the recorder they get the metrics
        ]
        trainer = Trainer(
            run_name=recipe.run_name,
            seed=recipe.seed,
            model=task,
            optimizers=optimizer,
            algorithms=[*components.algorithms, *([] if has_norm else [GradientNorm()]), sharding.FixedBuckets()],
            callbacks=in_order(own_callbacks, components.callbacks),
            loggers=[recorder],
            progress_bar=False,
            train_dataloader=dataloaders.data_spec(train, split, task_run.prepare),
            spin_dataloaders=False,
            eval_dataloader=evaluation.for_composer(eval_rows, kept_step, ranks) or None,
            max_duration=f"{job.last_step}ba",
            device_train_microbatch_size=plan.microbatch,
            accumulate_train_batch_on_tokens=True,
            **placement,
        )
    if unused:
        unused.watch(task)
    if shrinking:
        shrinking.watch(trainer)
    for algorithm in components.algorithms:
        if isinstance(algorithm, SkipStep):
            algorithm.watch(trainer)
    if recipe.component("optimizer").is_built_in:  # a user's optimizer may need a closure
        compat.step_without_closure(trainer)
    state = trainer.state
    compat.without_integrations(state)
    train.position = lambda: (state.timestamp.epoch.value, state.timestamp.batch_in_epoch.value)
    rewind = next((callback for callback in components.callbacks if isinstance(callback, Rewind)), None)
    rewinder = Rewinder(rewind, trainer, recorder, checkpointer) if rewind and checkpointer else None
    return TrainerParts(trainer, recorder, checkpointer, plan.recomputes, rewinder, task_run)


def _stream_metrics(job: Job, task: Task, order: RunOrder) -> StreamMetrics | None:
    if not job.train.names:
        return None
    return StreamMetrics(job.train.names, task, job.clock.seq_len, (lambda: order.order) if order.passes else None)


def _warn_of_the_device(job: Job, device: str, precision: Precision) -> None:
    if device == "cpu" and precision.computes_in_bf16 and not has_native_bf16():
        log.warning(f"This CPU seems to have no bf16 instructions, so {precision} will be slower than fp32.")
    for name in registry.GPU_CALLBACKS if device != "gpu" else ():
        if name in job.recipe.callbacks:
            log.warning(f"The callback {name} watches a GPU's memory, so here it reports nothing.")


def _recorder(job: Job, components: Components) -> Recorder:
    listeners = [component.build(job.clock, run_dir=job.folder.path) for component in job.recipe.components("loggers")]
    if job.world.rank == 0:
        labels = [*components.evaluators, *([job.test[0].prefix] if job.test else [])]
        listeners.append(Progress(job.last_step, Every(job.recipe.console_log_interval, job.clock), labels))
    return Recorder(job.folder if job.world.rank == 0 else None, listeners, components.best)


def _memory_plan(
    job: Job, ranks: Ranks, device: str, precision: Precision, network: Trainable, teacher: Trainable | None
) -> memory.MemoryPlan:
    plan = memory.plan_memory(job, network, precision, gpu_bytes() if device == "gpu" else None, teacher)
    memory.check_room(job, network, precision, plan)
    # Under FSDP the ranks must make equally many passes, whatever GPUs they have.
    plan = replace(plan, microbatch=min(ranks.each(lambda: plan.microbatch)))
    check_cuda_graphs(job, device, plan.microbatch)
    return plan


def _throughput(job: Job, network: Trainable, device: str, precision: Precision) -> Throughput:
    peak = job.recipe.peak_flops or peak_flops(device, precision)
    if device == "gpu" and not peak:
        log.info(f"The peak of the {torch.cuda.get_device_name()} is not known, so there is no MFU. Set peak_flops.")
    is_measured = device == "cpu" and not job.recipe.peak_flops
    return Throughput(network.flops_per_token(job.clock.seq_len), peak and peak * job.world.size, is_measured)


def in_order(own: Iterable[Callback | None], from_the_recipe: list[Callback]) -> list[Callback]:
    """All the callbacks, in order. Each of the trainer's `own` must have its place above, or be None."""
    ordered = sorted(filter(None, own), key=_place)
    split = sum(isinstance(callback, BEFORE_THE_RECIPES) for callback in ordered)
    callbacks = [*ordered[:split], *from_the_recipe, *ordered[split:]]
    names = [Recorder.__qualname__, *(type(callback).__qualname__ for callback in callbacks)]
    for callback in callbacks:
        # The name comes first, as a callback may have no state to give before the run starts.
        if names.count(name := type(callback).__qualname__) > 1 and callback.state_dict():
            raise InputError(
                f"Two callbacks are of a class named {name}, and a checkpoint keeps only one state under each name. "
                "Give yours a class of its own, with another name."
            )
    return callbacks


def _place(callback: Callback) -> int:
    for place, kind in enumerate((*BEFORE_THE_RECIPES, *AFTER_THE_RECIPES)):
        if isinstance(callback, kind):
            return place
    raise TypeError(f"{type(callback).__name__} has no place in the order of the callbacks.")
