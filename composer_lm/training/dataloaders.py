"""A job's loaders, as Composer takes them."""

from collections.abc import Callable
from typing import Any

import torch
from composer import Callback, DataSpec, Logger, State

from composer_lm.data.collation import Batch, Sequences, count_rows, count_tokens
from composer_lm.data.loader import BatchLoader
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.models.network import IGNORE
from composer_lm.recipe.loaders import Loader
from composer_lm.training.job import Job


def sequences_of(job: Job, loader: Loader, data: Mixture) -> Sequences:
    shards = Shards(data, loader.dataset.cache_limit, **loader.dataset.shuffling(job.recipe.seed))
    settings = {"isolate": job.isolates_documents, "labels": job.labels, "tokenizer": job.tokenizer}
    return job.task_class.sequences(shards, job.clock.seq_len, **settings)


def batch_loader(job: Job, loader: Loader, data: Mixture, rows: int, device: str, **options: Any) -> BatchLoader:
    """`rows` is the global batch, and `options` are `BatchLoader`'s."""
    options |= {"num_workers": loader.num_workers, "predownload": loader.dataset.predownload}
    return BatchLoader(sequences_of(job, loader, data), rows, job.data_parallel, pin_memory=device == "gpu", **options)


def data_spec(
    loader: BatchLoader,
    split: Callable[[Batch, int], list[dict[str, Any]]] | None = None,
    prepare: Callable[[Batch], Batch] | None = None,
) -> DataSpec:
    def tokens(batch: Any) -> dict[str, float]:
        return batch.get("counts") or count_tokens(batch)

    counting = {"get_num_samples_in_batch": count_rows, "get_num_tokens_in_batch": tokens}
    return DataSpec(loader, batch_transforms=prepare, split_batch=split, **counting)


def counted_microbatches(batch: Batch, rows: int) -> list[dict[str, Any]]:
    """Split a batch, and count each part's tokens now: Composer asks once it is on the GPU, where that would wait."""
    starts = range(0, len(batch["input_ids"]), rows)
    parts = [{name: tensor[start : start + rows] for name, tensor in batch.items()} for start in starts]
    for part in (part for part in parts if "lengths" in part):  # padded only to its own longest row
        part |= {name: rows[:, : part["lengths"].max()] for name, rows in part.items() if rows.ndim > 1}
    return [{**part, "counts": count_tokens(part)} for part in parts]


def equal_microbatches(batch: Batch, rows: int) -> list[dict[str, Any]]:
    """Split a batch for a compiled model. Filler rows make the last part whole, or it would need another graph."""
    rows = min(rows, len(batch["input_ids"]))  # a phase's batch may be smaller than the microbatch
    if missing := -len(batch["input_ids"]) % rows:
        filler = {name: tensor[-1:].repeat_interleave(missing, dim=0) for name, tensor in batch.items()}
        filler["targets"].fill_(IGNORE)
        filler["real"].fill_(False)
        is_pinned = batch["input_ids"].is_pinned()
        batch = {name: torch.cat([batch[name], filler[name]]) for name in batch}
        batch = {name: tensor.pin_memory() for name, tensor in batch.items()} if is_pinned else batch
    return counted_microbatches(batch, rows)


class FollowLoaders(Callback):
    """Updates Composer and the compiler when the batch size changes, and prefetches the evaluations' shards."""

    def __init__(self, job: Job) -> None:
        self.job, self.shape, self.has_trained = job, 0, False

    def fit_start(self, state: State, logger: Logger) -> None:
        state.dataloader_len = len(state.train_dataloader)

    epoch_start = fit_start

    def batch_start(self, state: State, logger: Logger) -> None:
        earlier, self.shape = self.shape, min(len(state.batch["input_ids"]), state.device_train_microbatch_size)
        if self.job.recipe.compile_config and earlier not in (0, self.shape):
            torch.compiler.reset()  # or the second shape would get slower kernels, made for any shape

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self.has_trained:  # not at the start, as the first training batch is more urgent
            self.has_trained = True
            for loader in _eval_loaders(state):
                loader.download_ahead()


def _eval_loaders(state: State) -> list[BatchLoader]:
    loaders = (evaluator.dataloader.dataloader for evaluator in state.evaluators)
    return [loader for loader in loaders if isinstance(loader, BatchLoader)]


class CloseLoaders(Callback):
    def close(self, state: State, logger: Logger) -> None:
        for loader in (state.train_dataloader, *_eval_loaders(state)):
            if isinstance(loader, BatchLoader):
                loader.close()
