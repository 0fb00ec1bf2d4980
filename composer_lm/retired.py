"""Functions and classes of earlier releases that nothing here uses now. `moved.py` leads their old paths to them."""

from dataclasses import dataclass
from typing import Any

from composer import Callback

from composer_lm import compat, registry
from composer_lm.checkpoints.manager import CheckpointManager
from composer_lm.checkpoints.snapshot import Snapshot
from composer_lm.distributed import devices
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.parallelize import parallelize
from composer_lm.distributed.precision import choose_precision
from composer_lm.distributed.wrappers import unwrapped
from composer_lm.tasks.choice import implied_task
from composer_lm.training import build, evaluation, lifecycle, memory, meta_init, network, resume, saving


def _manager(job: Any, ranks: Any, start: Any = None) -> CheckpointManager:
    manager = CheckpointManager(job.recipe.save_folder, job.scratch, ranks, job.recipe.save_num_checkpoints_to_keep)
    if start:
        manager.newest = start.state.record if start.state and start.is_own else None
        manager.retention.damaged.update(start.damaged)
    return manager


def assemble(job: Any, device: str, ranks: Any, start: Any, preemption: Any) -> Any:
    return build.build_trainer(job, device, _manager(job, ranks, start), start, preemption)


def begin(job: Any, shelf: Any, start: Any, parts: Any) -> None:
    for name in reversed(start.discarded) if job.world.rank == 0 else ():
        shelf.remove(name)
    lifecycle.record_start(job, shelf, start, parts)


def find_start(job: Any, shelf: Any, ranks: Any) -> Any:
    return resume.find_start(job, CheckpointManager(shelf and shelf.store.url, job.scratch, ranks))


def fetch_checkpoint(job: Any, folder: Any, ranks: Any) -> Any:
    return _manager(job, ranks).fetch(folder)


def write_state(state: Any, folder: Any) -> list[str]:
    return Snapshot.of_state(state).write(folder)


def build_checkpointer(job: Any, ranks: Any, start: Any, recorder: Any, network: Any, kept_step: Any) -> Any:
    manager = _manager(job, ranks, start)
    return saving.Checkpointer(job, manager, recorder, network, kept_step, start.order) if manager.saved else None


@dataclass(eq=False)
class Checkpointer(saving.Checkpointer):
    """The first release's constructor, which took functions where `saving.Checkpointer` takes a job."""

    publisher: Any
    staging: Any
    ranks: Any
    every: Any
    retention: Any
    describe: Any
    prepare: Any
    attach: Any
    newest: Any = None

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return saving.Checkpointer in other.__mro__  # so that a callback still finds a run's own among the others

    def fit_start(self, state: Any, logger: Any) -> None:
        pass

    def __post_init__(self) -> None:
        self.checkpoints = CheckpointManager(self.publisher.checkpoints.store.url, self.staging, self.ranks)
        vars(self.checkpoints).update(uploader=self.publisher, retention=self.retention, newest=self.newest)
        self.checkpoints.on_complete = self.publisher.on_complete
        self.publisher.on_complete = self.checkpoints._record_completed
        self.__dict__.update(_record=self.describe, _before_save=self.prepare, _attach=self.attach)


def build_model(job: Any, start: Any, ranks: Any, notes: Any) -> Any:
    device = devices.choose_device(job.recipe, job.world.size)
    precision, fsdp = choose_precision(job.recipe, device), job.recipe.fsdp_config
    task, fill = network.build_task(job, start, ranks, device, precision, network.load_teacher(job, precision), notes)
    with parallelize(job, task, device, precision, bool(fsdp and fsdp.activation_checkpointing is True), fill):
        return task


def filling_shards(job: Any, start: Any, device: str) -> Any:
    def fill(task: Any) -> None:
        if any(parameter.is_meta for parameter in task.parameters()):  # Composer calls this for any model
            meta_init.fill(job, start, device, task)

    return compat.meta_init_by(fill)


def fitting_microbatch(job: Any, network: Any, precision: str, gpu_memory: float | None) -> int:
    return memory.plan_memory(job, network, precision, gpu_memory).microbatch


def choose_microbatch(job: Any, network: Any, device: str, precision: str) -> int:
    return fitting_microbatch(job, network, precision, devices.gpu_bytes() if device == "gpu" else None)


def sequences_of(shards: Any, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Any:
    task: Any = registry.tasks.load(implied_task(labels))
    return task.sequences(shards, seq_len, isolate=isolate, labels=labels, tokenizer=tokenizer)


def evaluated_metrics(job: Any) -> Any:
    return evaluation.metrics_of(evaluation.build_evaluators(job, "cpu"))


def evaluators(job: Any, microbatch: int, device: str, kept_step: int | None, task: Any = None) -> Any:
    runner = evaluation.Evaluation(job, evaluation.build_evaluators(job, device), task)
    return runner.for_composer(microbatch, kept_step, Ranks(job.world, job.recipe.dist_timeout))


class EvalTables(Callback):
    def eval_end(self, state: Any, logger: Any) -> None:
        label = state.dataloader_label
        evaluation.log_tables(logger, label, unwrapped(state.model).tables(state.eval_metrics[label]))
