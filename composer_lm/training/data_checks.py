"""Warnings of settings under which a job would read its data slowly, or not as its recipe means."""

import logging

from composer_lm.data.cache_size import small_cache_warning
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.interleaving import Shares
from composer_lm.data.mixture import Mixture
from composer_lm.recipe.loaders import Dataset
from composer_lm.training.job import Job

log = logging.getLogger(__name__)


def warn_of_the_data(job: Job) -> None:
    recipe, dataset = job.recipe, job.recipe.train_loader.dataset
    _check_cache(job, "train_loader", dataset, job.train, [stage.shares for stage in job.stages] or [job.train.shares])
    for loader, data in job.evals:
        _check_cache(job, "eval_loader", loader.dataset, data, [data.shares])
    is_lazy = not all(passes.is_whole for passes in job.train.passes(job.pieces, job.clock.rows_per_epoch))
    if dataset.shuffle and dataset.shuffle_algo == "naive" and is_lazy:
        log.warning("Data of this size is shuffled a group of shards at a time, so `naive` mixes only those. Use py1e.")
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
