"""Warnings of shards whose tokens are not those that the model will be given when it is used."""

import logging

from composer_lm.data.bos import warn_of_a_missing_bos
from composer_lm.training.job import Job

log = logging.getLogger(__name__)


def warn_of_the_tokens(job: Job) -> None:
    first = job.train.first
    sources = [*job.train.sources, *(source for _, data in job.evals for source in data.sources)]
    by_root = {str(source.root): source for source in reversed(sources)}
    for root, source in by_root.items():
        warn_of_a_missing_bos(source, job.tokenizer)
        marks = {each.manifest.tokenizer.full_fingerprint for each in (first, source)}
        if len(marks - {None}) > 1:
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
