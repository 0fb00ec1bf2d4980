"""A worker's second task: it tokenizes one chunk, or one window of a long document."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from data_tools.common.records import Document
from data_tools.common.work import Work, key_of
from data_tools.filters import chunks
from data_tools.filters.chunks import KeptChunk
from data_tools.filters.holdout import Holdout
from data_tools.tokenizing.batches import Batch
from data_tools.tokenizing.encoding import Encoded, Encoder


@dataclass(frozen=True)
class Job:
    number: int
    chunk: KeptChunk
    window: int  # of a long document
    splits: tuple[str, ...]  # that it tokenizes

    @property
    def bytes(self) -> int:
        """About how much text it has."""
        return self.chunk.bytes // _windows(self.chunk)

    def without(self, done: dict[str, int]) -> "Job":
        """This job without the splits for which it is done. `done` counts each split's finished jobs."""
        return replace(self, splits=tuple(split for split in self.splits if self.number >= done.get(split, 0)))


def jobs_of(kept: Iterable[KeptChunk], holdout: Holdout) -> list[Job]:
    windows = [(chunk, window) for chunk in kept if chunk.documents for window in range(_windows(chunk))]
    also = {"train": ("val",) * bool(holdout.method)}
    return [
        Job(n, chunk, window, (chunk.split, *also.get(chunk.split, ()))) for n, (chunk, window) in enumerate(windows)
    ]


def key_of_jobs(jobs: list[Job]) -> str:
    """Identifies the division into jobs, which differs if the same documents come in other files."""
    return key_of([(job.chunk.split, job.chunk.documents, job.window) for job in jobs], chunks.PIECE_UNITS)


def _windows(chunk: KeptChunk) -> int:
    return -(-chunk.size // chunks.PIECE_UNITS) if chunk.is_long else 1


@dataclass(frozen=True)
class JobEncoder:
    work: Work
    holdout: Holdout
    encoder: Encoder

    def encode(self, job: Job, batches: Iterable[Batch] | None = None) -> dict[str, Encoded]:
        """The ids of each split. A worker that cannot read the chunk is given its `batches`."""
        encoded: dict[str, list[Encoded]] = {split: [] for split in job.splits}
        for batch in self.batches(job) if batches is None else batches:
            encoded[batch.split].append(self.encoder.encode(batch))
        return {split: _joined(split, parts) for split, parts in encoded.items()}

    def batches(self, job: Job) -> Iterator[Batch]:
        chunk = job.chunk
        documents = self.holdout.apply(chunk.measured(self.work), chunk.size_before)
        documents = (document for document in documents if document.split in job.splits)
        if not chunk.is_long:
            return self.encoder.batches(documents)
        return (batch for document in documents for batch in self._in_window(document, job.window))

    def _in_window(self, document: Document, window: int) -> Iterator[Batch]:
        pieces: Any = document.record.chunks  # type: ignore[union-attr]
        return self.encoder.batcher.window(document, pieces.stop - pieces.start, window, chunks.PIECE_UNITS)


def _joined(split: str, parts: list[Encoded]) -> Encoded:
    if not parts:
        return Encoded(split, np.empty(0, np.uint16), None, np.empty(0, int), 0)
    starts = np.cumsum([0, *(len(part.ids) for part in parts)])
    return Encoded(
        split,
        np.concatenate([part.ids for part in parts]),
        None if parts[0].flags is None else np.concatenate([part.flags for part in parts]),
        np.concatenate([part.ends + start for part, start in zip(parts, starts, strict=False)]),
        sum(part.bytes for part in parts),
        sum(part.dropped for part in parts),
        sum(part.truncated for part in parts),
    )
