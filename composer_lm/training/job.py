"""A job is a recipe with its data and its ranks: all that can be known, and refused, before torch is imported."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from composer_lm import registry
from composer_lm.checkpoints.code_files import read_code
from composer_lm.checkpoints.run_folder import RunFolder
from composer_lm.data.benchmarks.prompts import Benchmark, read_benchmarks
from composer_lm.data.mixture import Mixture
from composer_lm.distributed.world import Layout, World
from composer_lm.recipe import limits
from composer_lm.recipe.changes import Change, changes, defaults_of, with_defaults
from composer_lm.recipe.components import Component
from composer_lm.recipe.durations import Clock
from composer_lm.recipe.loaders import EvalLoader
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe
from composer_lm.tasks.choice import POST_TRAINING, choose_task, data_obstacle, implied_task
from composer_lm.training.job_data import find_evals, find_test, find_train
from composer_lm.training.phases import Stage, with_phases
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import fingerprint, load_tokenizer, stored_tokenizer

log = logging.getLogger(__name__)

_TRIAL_EXAMPLES = 8  # of each benchmark, in a `fast_dev_run`


@dataclass(frozen=True)
class Job(Layout):
    train: Mixture
    evals: list[tuple[EvalLoader, Mixture]]
    clock: Clock
    model_options: dict[str, Any]  # with every default filled in, so that a checkpoint describes itself
    test: tuple[EvalLoader, Mixture] | None = None
    stages: list[Stage] = field(default_factory=list)  # the run's start, and then each phase
    benchmarks: list[Benchmark] = field(default_factory=list)

    @classmethod
    def prepare(cls, recipe: Recipe, world: World) -> "Job":
        train = find_train(recipe)
        clock, stages = with_phases(recipe, train, _clock(recipe, train))
        for key, batch_size in recipe.batch_sizes.items():
            _check_batch(batch_size, recipe.place(key), Layout(recipe, world).data_parallel)
        _check_shard_degree(Layout(recipe, world))
        evals = find_evals(recipe, train, clock)
        options = _model_options(recipe, train, clock)
        test = find_test(recipe, train, clock)
        job = cls(recipe, world, train, evals, clock, options, test, stages, _benchmarks(recipe))
        _check_task(job)
        return job

    @property
    def pieces(self) -> int:
        """How many sequences each training row is cut into."""
        return self.train.first.pieces(self.clock.seq_len)

    @property
    def last_step(self) -> int:
        return min(self.clock.total_steps, self.trial_batches or self.clock.total_steps)

    @property
    def trial_batches(self) -> int | None:
        """How many batches each stage of a `fast_dev_run` takes."""
        return 3 if self.recipe.fast_dev_run is True else self.recipe.fast_dev_run or None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.recipe.run_dir).expanduser())

    @property
    def scratch(self) -> Path:
        """This node's place for checkpoints on their way to and from object storage."""
        return self.folder.path / f".scratch-{self.world.node}"

    @property
    def task(self) -> Component:
        return choose_task(self.recipe, self.labels, self.train.first.manifest.kind)

    @property
    def task_class(self) -> Any:
        return registry.tasks.load(self.task.name)

    @cached_property
    def device_batch_shape(self) -> tuple[int, int]:
        """The rows that a rank trains on in its largest step, once the task has prepared them, and their tokens."""
        options = self.task.arguments(self.clock, **dict.fromkeys(registry.tasks.reserved))
        shape, sizes = self.task_class.batch_shape, (self.device_batch_size, self.clock.seq_len)
        rows, tokens = zip(*(shape(options, source.manifest, *sizes) for source in self.train.sources), strict=True)
        return max(rows), max(tokens)

    @property
    def labels(self) -> list[str] | None:
        """The classes, if the model is a classifier."""
        return self.model_options.get("labels")

    @property
    def isolates_documents(self) -> bool:
        return self.model_options.get("isolate_documents", False)

    @cached_property
    def code(self) -> dict[str, bytes]:
        """The files of `code_paths`. Ask for them before training, as they may be edited while it runs."""
        return read_code(self.recipe.code_paths)

    @cached_property
    def tokenizer(self) -> Any:
        if not self.recipe.tokenizer:
            return stored_tokenizer(self.train.first.root / "tokenizer")
        named = load_tokenizer(self.recipe.tokenizer)
        self.train.first.check_tokenizer(fingerprint(named), self.recipe.tokenizer)
        return named

    def resolved_recipe(self) -> dict[str, Any]:
        """The recipe with nothing left to defaults, interpolation or the data."""
        model = {"name": self.recipe.model["name"], **to_jsonable_python(self.model_options)}
        is_implied = self.task.name == self._implied_task and not self.task.options
        task = None if is_implied else {"name": self.task.name, **to_jsonable_python(self.task.options)}
        return self.recipe.model_dump(mode="json") | {"max_seq_len": self.clock.seq_len, "model": model, "task": task}

    @property
    def _implied_task(self) -> str:
        """The task that the model implies. A saved recipe leaves it out, unless it has options."""
        return implied_task(self.labels, self.recipe.distillation is not None)

    def changes_since(self, saved: dict[str, Any]) -> list[Change]:
        """How the recipe differs from a saved one. An option added since then counts as left at its default."""
        saved, now = with_defaults(saved, self.recipe), self.resolved_recipe()
        if saved["model"]["name"] == now["model"]["name"]:
            defaults = defaults_of(registry.models.load(now["model"]["name"]))
            added = {key: value for key, value in defaults.items() if key in now["model"]}
            saved["model"] = added | with_defaults(saved["model"], self.model_options)
        implied = {"name": self._implied_task}
        if self.task.is_built_in and (saved["task"] or implied)["name"] == self.task.name:
            saved["task"], now["task"] = saved["task"] or implied, now["task"] or implied
        return changes(saved, now)


def _check_task(job: Job) -> None:
    task, scored = job.task, [data for _, data in (*job.evals, *filter(None, [job.test]))]
    for source in (source for data in (job.train, *scored) for source in data.sources):
        if obstacle := data_obstacle(task.name, source, job.clock.seq_len):
            raise task.place.error(obstacle)
    if task.name in POST_TRAINING and not job.recipe.task:
        log.warning(
            f"{job.train.first.root} holds preference pairs, so the task is DPO. To say so, set task.name=dpo. "
            "To fine-tune on the chosen answers, set task.name=causal_lm."
        )


def _benchmarks(recipe: Recipe) -> list[Benchmark]:
    trial = {"limit": _TRIAL_EXAMPLES} if recipe.fast_dev_run else {}
    with recipe.place("icl_tasks").blamed_for(InputError):
        return read_benchmarks([task.model_copy(update=trial) for task in recipe.icl_tasks])


def _clock(recipe: Recipe, train: Mixture) -> Clock:
    seq_len = recipe.max_seq_len or train.first.manifest.seq_len
    rows, batch_size = train.rows * train.first.pieces(seq_len), recipe.global_train_batch_size
    if rows > limits.EPOCH_ROWS:
        raise recipe.place("train_loader.dataset").error(
            f"an epoch of {rows:,} rows is over the limit of {limits.EPOCH_ROWS:,}. Lower `repeat`, or set epoch_size."
        )
    if rows < batch_size:
        raise recipe.place("global_train_batch_size").error(
            f"{train.first.root} has {rows} training rows, fewer than one batch of {batch_size}. "
            "Lower the batch size, or convert more text or with a shorter --seq-len."
        )
    drop_last = recipe.train_loader.drop_last
    rows_per_epoch = rows - rows % batch_size if drop_last else rows
    return Clock(batch_size, seq_len, rows_per_epoch, cuts_at_epochs=not drop_last).lasting(recipe.max_duration)


def _check_batch(batch_size: int, place: Place, world: World) -> None:
    if batch_size < world.size:
        raise place.error(f"{batch_size} rows leave some of the {world.size} ranks idle. Raise it, or use fewer ranks.")
    if batch_size % world.size:
        log.warning(
            f"A batch of {batch_size} rows does not divide among {world.size} ranks. The result is the same, "
            "but some ranks spend time on an unscored filler row."
        )


def _check_shard_degree(layout: Layout) -> None:
    recipe, world = layout.recipe, layout.data_parallel
    degree = recipe.fsdp_config and recipe.fsdp_config.data_parallel_shard_degree
    if degree and world.size > 1 and world.size % degree:
        raise recipe.place("fsdp_config.data_parallel_shard_degree").error(
            f"{world.size} ranks do not fall into groups of {degree}. Choose a divisor of {world.size}."
        )


def _model_options(recipe: Recipe, train: Mixture, clock: Clock) -> dict[str, Any]:
    model = recipe.component("model")
    needed = {"vocab_size": train.first.manifest.tokenizer.vocab_size, "max_seq_len": clock.seq_len}
    offered = {"labels": train.first.manifest.labels, "text_pairs": train.first.manifest.text_pairs, **needed}
    options = model.arguments(clock, **offered)
    if "labels" in options:  # the model asks for classes, though the shards may have none
        train.first.check_labels(options["labels"], options.get("text_pairs"))
    choose_task(recipe, options.get("labels"))
    for key, least in needed.items():
        if options.get(key, least) < least:
            raise (model.place / key).error(f"the data needs at least {least}. Remove the key, or raise it.")
    description = model.build(clock, **offered)  # this finds options that contradict each other
    if options.get("load_in_4bit") and recipe.fsdp_config and recipe.fsdp_config.sharding_strategy != "NO_SHARD":
        raise recipe.place("model.load_in_4bit").error(
            "weights in 4 bits cannot be sharded: each rank holds all. Set fsdp_config.sharding_strategy=NO_SHARD."
        )
    if options.get("class_weights") == "balanced" and not train.label_counts:
        raise (model.place / "class_weights").error(
            "these shards do not count their labels. Convert the corpus again, or give a weight for each label."
        )
    trains = getattr(description, "trains", "all")
    if "embeddings_first" in recipe.algorithms and trains in ("adapter", "embeddings", "head"):
        raise recipe.place("algorithms.embeddings_first").error(
            f"the model trains its {trains} alone, so there is nothing to unfreeze later. Change model.train."
        )
    return options
