"""Warnings about a job's data: settings that make it slow or unfair to read, and tokens that do not suit the model."""

import logging
from collections.abc import Iterator

import numpy as np

from composer_lm.data.bos import warn_of_a_missing_bos
from composer_lm.data.cache_size import small_cache_warning
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.index import Spans
from composer_lm.data.interleaving import Shares
from composer_lm.data.mixture import Mixture
from composer_lm.recipe.loaders import Dataset
from composer_lm.training.job import Job
from composer_lm.training.run_order import RunOrder

log = logging.getLogger(__name__)

_TRIAL_STEPS = 100  # a shorter run tries the recipe out, and needs no fair sample
_EXCESS = 0.25  # of one shard's share in what is read, over its share in the data


def warn_of_the_data(job: Job) -> None:
    recipe, dataset = job.recipe, job.recipe.train_loader.dataset
    _check_cache(job, "train_loader", dataset, job.train, [stage.shares for stage in job.stages] or [job.train.shares])
    for loader, data in job.evals:
        _check_cache(job, "eval_loader", loader.dataset, data, [data.shares])
    is_lazy = not all(passes.is_whole for passes in job.train.passes(job.pieces, job.clock.rows_per_epoch))
    if dataset.shuffle and dataset.shuffle_algo == "naive" and is_lazy:
        log.warning("Data of this size is shuffled a group of shards at a time, so `naive` mixes only those. Use py1e.")
    for warning in unfair_samples(job):
        log.warning(warning)
    downloads_a_mixture = len(job.train.sources) > 1 and any(source.cache for source in job.train.sources)
    if downloads_a_mixture and dataset.num_canonical_nodes > 1 and job.world.nodes > 1:
        log.warning("In a mixture every node reads every shard, so num_canonical_nodes spares no downloads.")
    for name, weight, share in zip(job.train.names, job.train.weights, job.train.shares, strict=False):
        if "repeat" in weight and not share:
            log.warning(
                f"A repeat of {weight['repeat']} is less than one row of the stream '{name}', so it is not read."
            )
    for first, last in recipe.skip_batches:
        if first > job.clock.total_steps:
            log.warning(f"skip_batches has [{first}, {last}], and the run ends at step {job.clock.total_steps}.")
    if "rewind" in recipe.callbacks and not (recipe.save_interval or recipe.save_milestone_interval):
        log.warning("Without a save_interval, a rewind may have to repeat the run from its first step. Set one.")


def warn_of_the_tokens(job: Job) -> None:
    first = job.train.first
    sources = [*job.train.sources, *(source for _, data in job.evals for source in data.sources)]
    by_root = {str(source.root): source for source in reversed(sources)}
    for root, source in by_root.items():
        warn_of_a_missing_bos(source, job.tokenizer)
        fingerprints = {each.manifest.tokenizer.full_fingerprint for each in (first, source)}
        if len(fingerprints - {None}) > 1:
            log.warning(
                f"{root} and {first.root} have one vocabulary, but differ in chat template or in how text is cut. "
                "The model is saved with the tokenizer of the latter. If that is wrong, convert both alike."
            )
    for source in job.train.sources:
        if source.manifest.kind in ("dialogue", "preference") and job.pieces > 1:
            log.warning(
                f"max_seq_len cuts the rows of {source.root} in {job.pieces}, so some answers are trained without "
                f"their prompts. Convert with --seq-len {job.clock.seq_len}."
            )


def unfair_samples(job: Job) -> Iterator[str]:
    """A shuffle mixes a few shards at a time, so a part of an epoch may come mostly from one of them."""
    if not job.recipe.train_loader.dataset.shuffle or job.last_step < _TRIAL_STEPS:
        return
    run = RunOrder.fresh(job)
    streams = zip(job.train.sources, run.order.streams, run.order.trained(job.last_step), run.passes or (), strict=True)
    for source, stream, trained, passes in streams:
        sizes = np.array(source.entries.rows) * job.pieces
        if len(sizes) == 1 or not 0 < trained < min(stream.walk.length, sizes.max() / _EXCESS):
            continue
        read = np.bincount(Spans(sizes).of(stream.walk.take(0, trained)), minlength=len(sizes)) / trained
        held = sizes / sizes.sum()
        shard = (read - held).argmax()
        if read[shard] - held[shard] > _EXCESS:
            fix = "shuffle_algo=naive" if passes.is_whole else "num_canonical_nodes=32"
            yield (
                f"In {job.last_step:,} steps, {read[shard]:.0%} of the rows from {source.root} come from one shard, "
                f"which holds {held[shard]:.0%} of them. If the corpus is sorted, as by source, that is no fair "
                f"sample. For a new run, set train_loader.dataset.{fix}."
            )


def _check_cache(job: Job, key: str, dataset: Dataset, data: Mixture, mixes: list[Shares]) -> None:
    if dataset.cache_limit is None:
        return
    canonical, nodes = dataset.num_canonical_nodes, job.world.nodes
    own = canonical // nodes if len(data.sources) == 1 and canonical % nodes == 0 else canonical
    read = [[source for source, share in zip(data.sources, shares, strict=True) if share] for shares in mixes]
    pieces = data.pieces_scored(job.clock.seq_len)
    shuffling = Shuffling(**dataset.shuffling(job.recipe.seed))
    if warning := small_cache_warning(dataset.cache_limit, read, shuffling, pieces, own):
        log.warning(f"{key}.dataset.cache_limit: {warning}")
