"""Finds the documents that hold a test item of a benchmark."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from data_tools.common.errors import InputError
from data_tools.filters.grams import GramHasher, Words, blocks_of, hash_words

MATCH_WORDS = 13
FEWEST_WORDS = 4  # an item of fewer, such as "Thank you", matches only a document that is nothing else
_WHOLE_DOCUMENT = 0  # in place of a length
_FILTER_BITS = 24


class TestText(NamedTuple):
    text: str
    is_item: bool  # whether it counts even if it is short. An answer such as "Paris" does not


class Benchmarks:
    """The hashes of the benchmarks' word n-grams, by their length. The `repr` is part of the work folder's keys."""

    def __init__(self, texts: Mapping[str, Iterable[TestText]]) -> None:
        self.names = list(texts)
        found: dict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
        for number, (name, tests) in enumerate(texts.items()):
            stretches = [each for each in _stretches(list(tests)) if len(each[1])]
            if not stretches:
                raise InputError(f"{name} holds no words. Give a benchmark's file, text or shards.")
            for length, hashes in stretches:
                found[length].append((hashes, number))
        self._sets = {length: _HashSet(found[length]) for length in sorted(found)}
        self._may_hold = np.zeros(2**_FILTER_BITS // 8, np.uint8)  # one bit rules out most hashes, without a search
        for each in self._sets.values():
            np.bitwise_or.at(self._may_hold, *_bit_of(each.hashes))
        self._digest = xxhash.xxh3_128_hexdigest(b"".join(each.hashes.tobytes() for each in self._sets.values()))

    def __repr__(self) -> str:
        return f"Benchmarks({self.names}, {self._digest})"

    def first_found(self, words: Words, grams: GramHasher) -> np.ndarray:
        """For each text, the number of the first benchmark of which it holds an item, or else `len(names)`."""
        found, counts = np.full(len(words.bounds) - 1, len(self.names)), np.diff(words.bounds)
        for length, known in self._sets.items():
            if length == _WHOLE_DOCUMENT:
                starts = words.bounds[:-1][counts > 0]
            else:
                starts = np.flatnonzero(grams.room >= length)
            hashes = grams.hashes(starts, length or grams.room[starts])
            places, bits = _bit_of(hashes)
            likely = np.flatnonzero(self._may_hold[places] & bits)
            are_known, numbers = known.look_up(hashes[likely])
            owners = np.searchsorted(words.bounds, starts[likely[are_known]], side="right") - 1
            np.minimum.at(found, owners, numbers)
        return found


class _HashSet:
    def __init__(self, parts: list[tuple[np.ndarray, int]]) -> None:
        self.hashes, firsts = np.unique(np.concatenate([hashes for hashes, _ in parts]), return_index=True)
        self._numbers = np.concatenate([np.full(len(hashes), number, np.int32) for hashes, number in parts])[firsts]

    def look_up(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = np.searchsorted(self.hashes, hashes) % len(self.hashes)
        are_known = self.hashes[places] == hashes
        return are_known, self._numbers[places[are_known]]


def _bit_of(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top = (hashes >> np.uint64(64 - _FILTER_BITS)).astype(np.intp)
    return top >> 3, (1 << (top & 7)).astype(np.uint8)


def _stretches(tests: list[TestText]) -> Iterable[tuple[int, np.ndarray]]:
    are_items = iter([test.is_item for test in tests])
    for block in blocks_of(test.text for test in tests):
        words, is_item = hash_words(block), np.fromiter(are_items, bool, len(block))
        grams, counts, owners = GramHasher(words), np.diff(words.bounds), words.owners
        # In a script without spaces, several of our words make up a true one.
        true_words = np.bincount(owners, 1 / words.widths, len(block))
        scale = np.rint(counts / np.maximum(true_words, 1)).astype(int).clip(1)
        lengths = np.where(is_item, np.minimum(counts, MATCH_WORDS * scale), MATCH_WORDS * scale)[owners]
        starts = np.flatnonzero(grams.room >= lengths)
        hashes = grams.hashes(starts, lengths[starts])
        kinds = np.where((counts < FEWEST_WORDS * scale)[owners], _WHOLE_DOCUMENT, lengths)[starts]
        for length in np.unique(kinds).tolist():
            yield length, hashes[kinds == length]
