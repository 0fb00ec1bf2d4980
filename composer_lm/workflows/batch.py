"""`batch`: the text that a step trains on, and where each of its rows comes from."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from composer_lm.checkpoints.locating import choose, locate
from composer_lm.checkpoints.record import FILENAME, Record
from composer_lm.checkpoints.run_folder import RECIPE
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.data.order import DataOrder
from composer_lm.distributed.world import World
from composer_lm.recipe.loading import load_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.training.job import Job
from composer_lm.training.run_order import PastChanged, RunOrder
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


def batch_rows(
    path: str | Path, overrides: Sequence[str] = (), *, step: int, count: int = 1, rewinds: int | None = None
) -> Iterator[dict[str, Any]]:
    """The rows of `count` steps from `step` on. With `rewinds`, as they were after that many of the run's rewinds."""
    job = Job.prepare(load_recipe(path, overrides), World())
    order = _after_rewinds(_order_of_the_run(job), rewinds)
    if step + count - 1 > job.clock.total_steps:
        log.warning(f"The run ends at step {job.clock.total_steps:,}. The later steps are those of a longer one.")
    from composer_lm.data.shards import Shards

    train, seq_len = job.train, job.clock.seq_len
    shards, labels = Shards(train, job.recipe.train_loader.dataset.cache_limit), train.first.manifest.labels
    for each in range(step, step + count):
        for number in order.batch(each).tolist():
            row_number, piece = divmod(number, job.pieces)
            (stream, in_stream), row = train.spans[row_number], shards.get_item(row_number)
            tokens = row["tokens"][: row.get("length")][piece * seq_len : (piece + 1) * seq_len]
            yield {
                "step": each,
                "stream": train.names[stream] if train.names else None,
                "row": in_stream,
                **({"piece": piece} if job.pieces > 1 else {}),
                **({"label": labels[row["label"]]} if labels else {}),
                "text": job.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False),
                **({"rejected": _rejected(job, row)} if "rejected_tokens" in row else {}),
            }


def _rejected(job: Job, row: dict[str, Any]) -> str:
    tokens = row["rejected_tokens"][: row["rejected_length"]].tolist()
    return job.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _order_of_the_run(job: Job) -> DataOrder:
    """The order that training would use. A run that has begun may have rewound, or have an earlier release's."""
    recipe, summary = job.recipe, {}
    if folder := _own_checkpoint(recipe, "last"):
        if recipe.resume_from and recipe.resume_from != _saved_recipe(folder)["resume_from"]:
            folder = _own_checkpoint(recipe, recipe.resume_from)
        else:
            summary = job.folder.read_summary()
    elif recipe.load_path and not recipe.load_weights_only:
        folder = locate(recipe.load_path, recipe.load_which)
    if not (order := folder and _order_after(job, folder)):
        return RunOrder.fresh(job).order
    for rewind in summary.get("rewinds", [])[len(order.rewinds) :]:  # those that no checkpoint has yet
        order = order.skipping(rewind["skipped"][0], rewind["skipped"][1], rewind["step"])
    return order


def _own_checkpoint(recipe: Recipe, which: str) -> Store | None:
    saved = CheckpointStore(Store(recipe.save_folder)) if recipe.save_folder and recipe.autoresume else None
    return saved.store / choose(saved, names, which) if saved and (names := saved.complete()) else None


def _saved_recipe(folder: Store) -> dict[str, Any]:
    return yaml.safe_load((folder / RECIPE).read())


def _order_after(job: Job, folder: Store) -> DataOrder | None:
    record, saved = Record.decode((folder / FILENAME).read()), _saved_recipe(folder)
    changed = job.changes_since(saved)
    causes = [str(change) for change in changed if change.is_refused]
    try:
        if not causes:
            return RunOrder.continuing(job, record, saved, changed).order
    except PastChanged as past:
        causes = list(past.args)
    log.warning(f"These are the rows of a new run, as the recipe is not that of {folder} ({causes[0]}).")
    return None


def _after_rewinds(order: DataOrder, count: int | None) -> DataOrder:
    rewinds = order.rewinds
    if count is None and rewinds:
        log.info(f"The run was rewound at step {rewinds[0].spike_step}. --rewinds 0 shows the rows as they were then.")
    if count is None or count == len(rewinds):
        return order
    if count > len(rewinds):
        raise InputError(f"The run has been rewound {len(rewinds)} times. Lower --rewinds.")
    earlier = replace(order, skips=())
    for skip in order.skips[: order.skips.index(rewinds[count])]:
        earlier = earlier.skipping(skip.first, skip.last, skip.spike_step)
    return earlier
