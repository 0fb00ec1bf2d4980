"""Finds the copies and near-copies among all the documents, from their hashes. It takes about 60 bytes for each."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from data_tools.filters.minhash import BANDS


def exact_copies(digests: np.ndarray) -> np.ndarray:
    """For each 128-bit digest, whether an equal one comes before it."""
    halves = digests.view(np.uint64).reshape(-1, 2)
    order = np.lexsort(halves.T)  # it is stable, so the first of equals stays first
    are_copies = np.zeros(len(order), bool)
    are_copies[order[1:]] = np.logical_and(*(np.diff(half[order]) == 0 for half in halves.T))
    return are_copies


def near_copies(bands_of_chunks: Iterable[np.ndarray], through_later: bool = True) -> np.ndarray:
    """Whether each document shares a band with an earlier one, or is linked to one `through_later` documents.

    Each array has a row for each band. The bands wait on disk, so that only one at a time is in memory.
    """
    with ExitStack() as stack:
        files, count = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(BANDS)], 0
        for bands in bands_of_chunks:
            count += bands.shape[1]
            for file, band in zip(files, bands, strict=True):
                file.write(band.tobytes())
        firsts = np.arange(count)  # of each document's group
        for file in files:
            file.seek(0)
            earlier, later = _links(np.frombuffer(file.read(), np.uint64))
            if through_later:
                firsts = _joined(firsts, earlier, later)
            else:
                firsts[later] = earlier
    return firsts != np.arange(count)


def _links(band: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of documents that, as chains, join all those with the same value."""
    order = np.argsort(band, kind="stable")
    same = np.flatnonzero(np.diff(band[order]) == 0)
    return order[same], order[same + 1]


def _joined(firsts: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Union-find on all links at once: each group points to the earliest that it is linked to, until none is left."""
    while len(one):
        one, other = firsts[one], firsts[other]
        apart = one != other
        one, other = one[apart], other[apart]
        np.minimum.at(firsts, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(firsts, further := firsts[firsts]):
            firsts = further
    return firsts
