"""MinHash signatures. Two texts of similarity s share a band with the probability 1 - (1 - s**ROWS)**BANDS."""

import numpy as np
import xxhash
from rensa import RMinHash

from data_tools.filters.grams import GramHasher, Words, mixed

SHINGLE_WORDS = 5
BANDS, ROWS = 14, 8
_SEED = 17
VERSION = RMinHash.ALGORITHM_VERSION  # signatures of two versions cannot be compared


def band_hashes(texts: list[str], words: Words, grams: GramHasher) -> np.ndarray:
    """A hash for each band of each text. One that is shorter than a shingle matches only the same words."""
    counts = np.diff(words.bounds)
    starts = np.flatnonzero(grams.room >= np.minimum(counts, SHINGLE_WORDS).repeat(counts))
    shingles = mixed(grams.hashes(starts, np.minimum(grams.room[starts], SHINGLE_WORDS)))
    offsets = np.searchsorted(starts, words.bounds).astype(np.uint64)
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, BANDS * ROWS, _SEED)
    signatures = np.array(matrix.to_rows(), np.uint64).reshape(len(texts), ROWS, BANDS)
    bands = np.zeros((len(texts), BANDS), np.uint64)
    for row in range(ROWS):
        bands = mixed(bands ^ signatures[:, row])
    for wordless in np.flatnonzero(counts == 0):
        bands[wordless] = xxhash.xxh3_64_intdigest(texts[wordless].encode())
    return bands
