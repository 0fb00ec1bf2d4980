"""The life of a run: start or resume, train, test, and record its status however it ends."""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from composer.algorithms.warnings import NoEffectWarning
from composer.utils import dist

from composer_lm import compat
from composer_lm.callbacks.divergence import Diverged, WeightsNotFinite
from composer_lm.callbacks.preemption import Interrupted, Preemption
from composer_lm.checkpoints.code_files import keep_code
from composer_lm.checkpoints.manager import CheckpointManager
from composer_lm.checkpoints.record import Damaged, Record
from composer_lm.checkpoints.run_folder import RECIPE, provenance
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.distributed import devices, sharding
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.parallelize import explaining_compile_failures
from composer_lm.distributed.precision import choose_precision
from composer_lm.distributed.signals import Preempted, listening
from composer_lm.distributed.world import threads_per_rank
from composer_lm.distributed.wrappers import local, unwrapped
from composer_lm.models.network import weights_in
from composer_lm.training.build import TrainerParts, build_trainer
from composer_lm.training.components import build_components
from composer_lm.training.debugging import determinism
from composer_lm.training.evaluation import score_test_split
from composer_lm.training.job import Job
from composer_lm.training.out_of_memory import explaining_lack_of_memory
from composer_lm.training.resume import Start, find_start
from composer_lm.training.saving import copy_run_folder
from data_tools.common.errors import Failure

log = logging.getLogger(__name__)


_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|remote process exited")


def run(job: Job, deadline: float) -> dict[str, Any]:
    device = devices.choose_device(job.recipe, job.world.size)
    if device == "gpu":
        devices.check_gpu_for_each_rank(job.world)
    with (
        explaining_compile_failures(job),
        explaining_lack_of_memory(job),  # inside, as the compiler can run out too
        compat.training_on_cpu() if device == "cpu" else nullcontext(),
        _explaining_lost_ranks(job),
        determinism(job.recipe.deterministic),
    ):
        return _run(job, device, deadline)


@contextmanager
def _explaining_lost_ranks(job: Job) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if job.world.size == 1 or not (cause := _LOST_RANK.search(str(error))):
            raise
        raise Failure(
            f"Rank {job.world.rank} has lost contact with another ({cause[0]}), whose own output may say why. "
            "Any checkpoints are intact. Run the same command on every node to continue."
        ) from None


def _run(job: Job, device: str, deadline: float) -> dict[str, Any]:
    compat.skip_slow_cpu_probe()
    compat.remember_composers_commit()
    torch.set_num_threads(threads_per_rank(job.world))
    if job.world.size > 1:
        dist.initialize_dist(sharding.composer_device(job, device), job.recipe.dist_timeout)
    recipe, keep, degree = job.recipe, job.recipe.save_num_checkpoints_to_keep, sharding.shard_degree(job)
    with (
        closing(Ranks(job.world, recipe.dist_timeout)) as ranks,
        closing(CheckpointManager(recipe.save_folder, job.scratch, ranks, keep, degree)) as checkpoints,
    ):
        summary = _attempt(job, device, checkpoints, Preemption(deadline, ranks))
    status, step = summary["status"], summary["step"]
    if status == "preempted":
        if not step:
            raise Preempted("stopped before the first step, so there was nothing to save.")
        if not recipe.save_folder:
            raise Preempted(f"stopped at step {step}, and not saved, as there is no save_folder.")
        command = "the same command" if recipe.autoresume else "it with autoresume=true"
        raise Preempted(f"stopped at step {step}, and saved. Run {command} to resume.")
    where = "Nothing was kept" if job.trial_batches else f"The run is in {job.folder.path}"
    log.info(f"{status.replace('_', ' ').capitalize()} at step {step}. {where}.")
    return summary


def _attempt(job: Job, device: str, checkpoints: CheckpointManager, preemption: Preemption) -> dict[str, Any]:
    """Build, train and test. Returns the run's summary."""
    ranks = checkpoints.ranks
    with warnings.catch_warnings():
        warnings.simplefilter("error", NoEffectWarning)
        try:
            components = build_components(job, device)  # first, or a mistake in them would stop a running attempt
            start = find_start(job, checkpoints)
            parts = build_trainer(job, device, checkpoints, start, preemption, components)
        except NoEffectWarning as warning:
            raise job.recipe.place("algorithms").error(f"one would have no effect: {warning} Remove it.") from None
    with listening(preemption.request):
        try:
            if start.stays_stopped:
                parts.trainer.state.stop_training()
            checkpoints.discard(start.discarded)
            ranks.first(checkpoints.attempt.check)
            ranks.each(lambda: record_start(job, checkpoints.saved, start, parts))
            checkpoints.clear_scratch()
            status = _train(job, start, parts)
            if job.test and status != "preempted" and not _test(job, checkpoints, parts, preemption):
                status = "preempted"
            ranks.each(lambda: _record_end(job, checkpoints, parts, status))
        except BaseException as error:
            if isinstance(error, Exception):  # a second Ctrl-C waits for nothing
                checkpoints.let_last_save_end()
            with suppress(OSError):  # the disk may be full
                _record_end(job, checkpoints, parts, "failed")
            raise
        finally:
            parts.trainer.engine.close()  # `Trainer.close` would also wait for ranks that may be gone
        # No rank leaves before all are done: the launcher would take that for a crash, and end the others.
        checkpoints.clear_scratch()
    return parts.recorder.summary


def _record_end(job: Job, checkpoints: CheckpointManager, parts: TrainerParts, status: str) -> None:
    if job.world.rank == 0 and checkpoints.attempt.is_superseded():
        parts.recorder.withdraw()
        checkpoints.attempt.check()
    parts.recorder.end(status)
    is_last = status not in ("preempted", "failed")
    with_history = is_last or not parts.checkpointer or parts.checkpointer.is_history_due()
    copy_run_folder(job, is_last, checkpoints.attempt, with_history)


def _train(job: Job, start: Start, parts: TrainerParts) -> str:
    """Train until the end or an interruption, and save. Returns the run's status."""
    state, interruption = parts.trainer.state, None
    try:
        try:
            if parts.task_run:
                parts.task_run.begin()
            if job.recipe.eval_first and state.evaluators and not start.state:
                parts.trainer.eval()
                parts.recorder.flush(state)
            _fit(parts, start.state.record if start.state else None)
        except Interrupted as caught:
            interruption = caught
        if parts.checkpointer and state.timestamp.batch.value:
            parts.checkpointer.save(state, before_eval=interruption is not None and interruption.during_eval)
            parts.checkpointer.finish(is_interrupted=interruption is not None)
    except Diverged:
        parts.recorder.flush(state)
        if parts.checkpointer:
            parts.checkpointer.checkpoints.wait()  # a good checkpoint may still be on its way
        raise
    parts.recorder.flush(state)
    if interruption:
        return "preempted"
    return "finished" if state.timestamp.batch.value >= job.last_step else "stopped_early"


def _fit(parts: TrainerParts, record: Record | None) -> None:
    """Train from the checkpoint that has this record, and again from an earlier one after each rewind."""
    while True:
        try:
            if record and record.before_eval:
                compat.evaluate_step(parts.trainer)
            if parts.trainer.state.timestamp < parts.trainer.state.max_duration:
                parts.trainer.fit()
            return
        except Diverged as spike:
            if not parts.rewinder or isinstance(spike, WeightsNotFinite):
                raise
            record = parts.rewinder.go_back(spike)


def _test(job: Job, checkpoints: CheckpointManager, parts: TrainerParts, preemption: Preemption) -> bool:
    """Score the test split. False if the run was asked to stop first: the same command then does just this."""
    state, checkpoint = parts.trainer.state, None
    step = state.timestamp.batch.value
    best = next(iter(parts.recorder.best.kept), step)
    if checkpoints.saved and best != step and job.recipe.test_checkpoint != "last":
        try:
            checkpoint, step = checkpoints.fetch(checkpoints.saved.store / f"ba{best}"), best
        except Damaged as cause:
            fix = "Restore it, or set test_checkpoint=last."
            raise Failure(f"The best checkpoint, ba{best}, cannot be tested: {cause}. {fix}") from None
    log.info(f"Scoring the test split with the weights of step {step}.")
    after_batch = partial(preemption.leave_if_asked, during_eval=True)
    wait = partial(preemption.wait_for_batch, during_eval=True)
    try:
        score_test_split(job, state, parts.trainer.logger, checkpoint, after_batch, wait)
    except Interrupted:
        return False
    checkpoints.check()
    parts.recorder.summary["tested_step"] = step
    parts.recorder.flush(state)
    return True


def record_start(job: Job, checkpoints: CheckpointStore | None, start: Start, parts: TrainerParts) -> None:
    """Put the run folder back to where the checkpoint left it, and say what is about to happen."""
    state, saved = parts.trainer.state, start.state
    is_over = saved is not None and not saved.record.before_eval and state.timestamp >= state.max_duration
    resumes, network = parts.recorder.summary["resumed_from"], unwrapped(state.model).network
    if checkpoints and start.is_own and job.world.rank == 0:
        job.folder.restore_summary(checkpoints.store)
    earlier = job.folder.read_summary() if start.is_own and job.world.rank == 0 else {}
    resumes = max(resumes, earlier.get("resumed_from", []), key=len)  # some may never have reached a checkpoint
    if job.world.rank == 0:
        if parts.checkpointer and saved and start.is_own:
            parts.checkpointer.restore_history(saved)
        elif saved:
            job.folder.restore_history(saved.path, saved.shared)
        else:
            job.folder.restore_history(None)
        if saved and is_over:
            job.folder.write(RECIPE, (saved.path / RECIPE).read_bytes())
        else:
            job.folder.write_recipe(job.resolved_recipe())
            keep_code(job.folder, job.code, saved)
    parts.recorder.update(
        step=state.timestamp.batch.value,
        tokens=state.timestamp.token.value,
        resumed_from=[*resumes, saved.record.step] if saved and not is_over else resumes,
        best=parts.recorder.best.best,
        checkpoint=saved.record.name if saved and start.is_own else None,
        save_folder=checkpoints and job.folder.pointer_to(checkpoints.store),
        parameters=sum(weights_in(*named) for named in state.model.named_parameters()),
        trainable_parameters=sum(p.numel() for p in state.model.parameters() if p.requires_grad),
        frozen_parameters=sum(weights_in(n, p) for n, p in state.model.named_parameters() if not p.requires_grad),
        non_embedding_parameters=network.non_embedding_parameters(),
        flops_per_token=network.flops_per_token(job.clock.seq_len),
        parameters_on_rank_0=sum(local(p).numel() for p in state.model.parameters()),
        **provenance(),
    )
    if not is_over or earlier.get("status") in ("running", "preempted", "failed"):
        parts.recorder.begin_tracking(job.resolved_recipe())
    if is_over:
        kept = {*earlier.keys() - parts.recorder.summary.keys(), "versions", "git_commit"}
        parts.recorder.update(**{key: value for key, value in earlier.items() if key in kept})
        fix = "change its callbacks" if start.stays_stopped else "raise max_duration"
        log.info(f"This run has already finished, so nothing is trained or changed. To continue, {fix}.")
        return
    _announce(job, start, parts)


def _announce(job: Job, start: Start, parts: TrainerParts) -> None:
    state, clock = parts.trainer.state, job.clock
    microbatch = state.device_train_microbatch_size
    precision = choose_precision(job.recipe, state.device.name)
    summary = parts.recorder.summary
    trained = f" ({summary['trainable_parameters']:,} trained)" if summary["frozen_parameters"] else ""
    rows = job.first_device_batch_size
    log.info(
        f"{job.recipe.run_name}: {summary['parameters']:,} parameters{trained}, {precision} on "
        f"{job.world.size} × {state.device.name}{' with FSDP' if state.fsdp_enabled else ''}; {clock.total_steps:,} "
        f"steps of {clock.batch_size} × {clock.seq_len} tokens ({clock.epochs(clock.total_steps):.2f} "
        f"epochs), each {math.ceil(rows / microbatch)} × {min(rows, microbatch)} rows a rank"
        f"{', with activation checkpointing' if parts.recomputes else ''}"
    )
    for stage in job.stages[1:]:
        log.info(f"From step {stage.after_step + 1:,}: {stage.describe(job.train.names)}")
    if start.state:
        log.info(f"Resuming from step {start.state.record.step}.")
    for change in start.changes:
        log.info(f"Changed since the checkpoint, and applied: {change}")
