"""Where a run starts: at its own newest good checkpoint, at `load_path`, or at step 0, but never there silently."""

import logging
import re
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from composer import Callback, Logger, State

from composer_lm.algorithms.averaging import drop_unused_averages
from composer_lm.checkpoints.attempt import read_owner
from composer_lm.checkpoints.locating import choose, locate
from composer_lm.checkpoints.manager import CheckpointManager
from composer_lm.checkpoints.record import MERGED, Damaged
from composer_lm.checkpoints.save_folder import may_be_the_same
from composer_lm.checkpoints.store import Checkpoint
from composer_lm.distributed.collectives import Ranks
from composer_lm.recipe.changes import Change
from composer_lm.training.job import Job
from composer_lm.training.run_order import PastChanged, RunOrder, streams_read_again
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

_START_OVER = "give the new run another run_name and save_folder, or delete the old run's folder and checkpoints"


@dataclass(frozen=True)
class Start:
    state: Checkpoint | None = None  # the whole state is loaded from here
    weights: Checkpoint | None = None  # or only the weights are taken from here
    is_own: bool = False  # whether `state` is this run's own checkpoint
    changes: list[Change] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # newer checkpoints that were skipped
    discarded: list[str] = field(default_factory=list)  # checkpoints that the recipe asks to have removed
    order: RunOrder | None = None  # how the data continues from `state`

    @property
    def stays_stopped(self) -> bool:
        """An early stop holds until the callbacks that made it are changed."""
        stopped = self.is_own and self.state is not None and self.state.record.stopped_early
        return stopped and not any(change.key.startswith("callbacks") for change in self.changes)


def find_start(job: Job, checkpoints: CheckpointManager) -> Start:
    """Choose the start, and then take the run over: a command that is refused must not stop a running one."""
    recipe, saved = job.recipe, checkpoints.saved
    checkpoints.clear_scratch()
    if saved and not saved.store.is_remote and job.world.nodes > 1:
        _check_disk_is_shared(job, saved.store, checkpoints.ranks)
    names, start = checkpoints.complete(), None
    try:
        start = _choose_start(job, checkpoints, names)
    except Damaged:
        if checkpoints.complete() == names:  # or an older attempt has removed what we were reading
            raise
    checkpoints.take_over(recipe.run_name, may_rename=recipe.save_overwrite)
    if start and checkpoints.complete() == names:
        return start
    checkpoints.clear_scratch()
    checkpoints.retention.damaged.clear()
    return _choose_start(job, checkpoints, checkpoints.complete())


def _choose_start(job: Job, checkpoints: CheckpointManager, names: list[str]) -> Start:
    recipe = job.recipe
    if names and recipe.autoresume:
        try:
            return _resume(job, checkpoints, names)
        except Damaged as cause:
            raise Damaged(f"{cause}. Restore one, or {_START_OVER}.") from None
    if names and not recipe.save_overwrite:
        raise InputError(f"{recipe.save_folder} holds a run. Set autoresume=true to resume it, or {_START_OVER}.")
    if recipe.resume_from:
        raise recipe.place("resume_from").error(f"{recipe.save_folder} holds no run to resume. Remove the key.")
    if not recipe.save_overwrite:
        checkpoints.ranks.first(partial(_check_nothing_is_lost, job))
    return replace(_load_path(job, checkpoints) if recipe.load_path else Start(), discarded=names)


def _check_disk_is_shared(job: Job, folder: Store, ranks: Ranks) -> None:
    """Otherwise the nodes would each hold a part of a checkpoint, and find that out only when they need it."""
    probe = folder / ranks.first(lambda: f".probe-{uuid.uuid4().hex[:8]}")
    ranks.first(partial(probe.write, b""))
    is_seen = ranks.each(probe.path.exists, only_if=job.world.local_rank == 0)
    ranks.first(probe.remove)
    if not all(is_seen):
        raise job.recipe.place("save_folder").error(
            f"{folder} is another folder on node {is_seen.index(False)} than on node 0. "
            "Give a URL such as s3://BUCKET/PREFIX, or a folder on a disk that all nodes share."
        )


def _resume(job: Job, checkpoints: CheckpointManager, names: list[str]) -> Start:
    assert checkpoints.saved
    recipe, store, discarded = job.recipe, checkpoints.saved.store, []
    checkpoint = checkpoints.newest_good(names)
    saved, damaged = checkpoint.read_recipe(), sorted(checkpoints.retention.damaged)
    # The first release recorded no owner. Where there is one, it has been compared already.
    is_renamed = recipe.run_name != saved["run_name"] and not checkpoints.ranks.first(partial(read_owner, store))
    if is_renamed and may_be_the_same(store, saved["save_folder"]):
        raise InputError(f"{store} belongs to the run '{saved['run_name']}'. Give this one its own save_folder.")
    if recipe.load_path and not _is_same_place(recipe.load_path, saved["load_path"]):
        raise InputError(
            f"load_path is new, but {store} holds a run already. To go back within that run, use resume_from. "
            f"To start anew, {_START_OVER}."
        )
    # Only when it is new, so that a requeued command resumes from its own progress.
    if recipe.resume_from and recipe.resume_from != saved["resume_from"]:
        good = [name for name in names if name not in damaged]
        name = checkpoints.ranks.first(partial(choose, checkpoints.saved, good, recipe.resume_from))
        checkpoint = checkpoints.newest_good([name])
        discarded = names[names.index(name) + 1 :]
    start = _from_whole_state(job, checkpoint, store / checkpoint.record.name)
    return replace(start, is_own=True, damaged=damaged, discarded=discarded)


def _is_same_place(location: str, saved_as: str | None) -> bool:
    return location == saved_as or (saved_as is not None and Store(location).place == Store(saved_as).place)


def _check_nothing_is_lost(job: Job) -> None:
    summary = job.folder.read_summary()
    if summary.get("checkpoint"):
        raise InputError(
            f"The run in {job.folder.path} saved {summary['checkpoint']} to {job.folder.checkpoints()}, but "
            f"save_folder ({job.recipe.save_folder}) holds no checkpoint. Correct save_folder, or {_START_OVER}."
        )
    if summary.get("status") in ("finished", "stopped_early"):
        raise InputError(f"{job.folder.path} holds a run that ended without checkpoints. To redo it, {_START_OVER}.")
    if summary.get("step"):
        log.warning(f"The last attempt ended before it had a complete checkpoint, so {job.folder.path} starts again.")


def _load_path(job: Job, checkpoints: CheckpointManager) -> Start:
    recipe = job.recipe
    folder = checkpoints.ranks.first(partial(locate, str(recipe.load_path), recipe.load_which))
    if recipe.save_folder and folder.is_in(Store(recipe.save_folder)):
        raise recipe.place("load_path").error("save_overwrite would remove it. Choose another save_folder.")
    try:
        checkpoint = checkpoints.fetch(folder, whole=recipe.load_weights_only)
    except Damaged as cause:
        raise recipe.place("load_path").error(f"{folder} is damaged: {cause}. Choose another step.") from None
    job.train.first.check_tokenizer(checkpoint.record.tokenizer, f"that of {folder}")
    if MERGED in checkpoint.record.files and not recipe.load_weights_only:
        raise recipe.place("load_path").error("a merged model has no optimizer's state. Set load_weights_only=true.")
    log.info(f"Starting from the {'weights' if recipe.load_weights_only else 'whole state'} of {folder}.")
    if recipe.load_weights_only:
        saved = checkpoint.read_recipe()
        _check_same_scaling(job, saved["model"], folder)
        if again := streams_read_again(job, checkpoint.record, saved):
            log.warning(
                f"load_weights_only reads {', '.join(again)} from the beginning, so the rows that these weights were "
                "trained on come again. To continue with the next rows, leave load_weights_only out. "
                + _phase_advice(checkpoint.record.step)
            )
        return Start(weights=checkpoint)
    if checkpoint.record.step >= job.clock.total_steps:
        raise recipe.place("max_duration").error(
            f"{folder} is at step {checkpoint.record.step} already. Raise it, or set load_weights_only=true."
        )
    return _from_whole_state(job, checkpoint, folder)


def _check_same_scaling(job: Job, saved: dict[str, Any], origin: Store) -> None:
    """These settings scale the forward pass, and no weight's shape would show that they differ."""
    for key, size in (("base_width", "d_model"), ("base_layers", "n_layers")):
        old, new = (model.get(key) or model.get(size) for model in (saved, job.model_options))
        if old != new and saved.get(size) == job.model_options.get(size):
            raise job.recipe.place(f"model.{key}").error(
                f"the weights of {origin} give other outputs under another value. Set it to {old}."
            )


def _from_whole_state(job: Job, checkpoint: Checkpoint, origin: Store) -> Start:
    """The start from a checkpoint's whole state, unless the recipe differs in what the checkpoint rests on."""
    record, saved, order, phase_after = checkpoint.record, checkpoint.read_recipe(), None, None
    changed = job.changes_since(saved)
    refused = [str(change) for change in changed if change.is_refused]
    if record.tokenizer != (tokenizer := job.train.first.manifest.tokenizer).fingerprint:
        refused.append(f"the tokenizer: that of {job.train.first.root} ({tokenizer.name}) is not the run's")
    try:
        order = RunOrder.continuing(job, record, saved, changed)
    except PastChanged as past:
        refused += past.args
        phase_after = past.phase_after
    if record.step > job.clock.total_steps:
        refused.append(f"max_duration: {job.clock.total_steps} steps, but {record.step} are done")
    if refused or not order:
        advice = _advice(refused, record.step, phase_after)
        if (again := job.recipe.resume_from) and again == saved["resume_from"]:
            advice += (
                f"resume_from={again} has acted already, and acts only once: name another step, or branch with "
                f"run_name=NEW load_path={job.folder.path} load_which={again}. "
            )
        raise InputError(_refusal(refused, origin, advice))
    if not order.passes and len(job.train.sources) > 1:
        log.warning(
            "An earlier release began this run, so it keeps that release's order, in which the mixture has its "
            "proportions only over a whole epoch. A part of one can be far off. A new run mixes exactly."
        )
    return Start(state=checkpoint, changes=changed, order=order)


def _advice(refused: list[str], step: int, phase_after: int | None) -> str:
    if phase_after:
        return (
            f"The phases must stay as they were, and a start in `dur` moves with max_duration: write it in ba. Or go "
            f"back with resume_from=STEP, to a checkpoint of step {phase_after} or before. "
        )
    is_of_the_data = re.compile(r"global_train_batch_size|the training data|train_loader\.dataset\.streams").match
    return f"{_phase_advice(step)} " if any(map(is_of_the_data, refused)) else ""


def _refusal(refused: list[str], origin: Store, advice: str) -> str:
    differences = "".join(f"\n  {difference}" for difference in refused)
    return (
        f"The run cannot resume from {origin}, because these have changed:{differences}\nChange them back, or give "
        f"a new run another run_name and save_folder. {advice}With load_path={origin} load_weights_only=true a new "
        "run starts from these weights, if the model's shape and the tokenizer are the same, and reads its data from "
        "the beginning."
    )


def _phase_advice(step: int) -> str:
    return (
        "To change the mixture or the batch size from there on, list any new stream with `proportion: 0`, and add a "
        f"phase such as {{start: {step}ba, streams: {{NAME: 0.5}}}} or {{start: {step}ba, global_train_batch_size: N}}."
    )


class Restore(Callback):
    """Loads the start's state where Composer itself would: after the model is sharded, and before `after_load`."""

    def __init__(self, checkpoints: CheckpointManager, start: Start, own_only: list[Any]) -> None:
        self.checkpoints, self.start = checkpoints, start
        # Another run's checkpoint must not hand down the state of these callbacks, such as its trackers' ids.
        self.forget = [] if start.is_own else [type(callback).__qualname__ for callback in own_only]

    def before_load(self, state: State, logger: Logger) -> None:
        if self.start.state:
            self.checkpoints.restore(state, logger, self.start.state, self.start.is_own, self.forget)
            drop_unused_averages(state)
