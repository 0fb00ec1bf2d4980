"""Hashes the words of many texts at once, and their n-grams, without regard to case, accents and punctuation."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_BLOCK_CHARACTERS = 2**17  # small enough for its arrays to stay in the processor's cache
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash. It is odd, so it has an inverse modulo 2**64
# Scripts without spaces, and the characters in a typical word. Each character is hashed as a word of its own.
_UNSPACED = {"CJK": 2, "HIRAGANA": 2, "KATAKANA": 2, "THAI": 4, "LAO": 4, "KHMER": 4, "MYANMAR": 4}
_UNKNOWN, _SEPARATOR, _ACCENT, _LETTER = 0, 1, 2, 3  # an unspaced character has _LETTER plus its number from above

_classes = np.zeros(0x110000, np.uint8)  # by code point, filled as they are met


class Words(NamedTuple):
    hashes: np.ndarray  # of the words of all the texts
    bounds: np.ndarray  # text i has the words from bounds[i] to bounds[i + 1]
    widths: np.ndarray  # for each, how many such make up a true word

    @property
    def owners(self) -> np.ndarray:
        """For each word, the number of its text."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


def blocks_of(texts: Iterable[str]) -> Iterator[list[str]]:
    """The texts, in lists of a size that `hash_words` is fastest on."""
    block, size = [], 0
    for text in texts:
        block.append(text)
        if (size := size + len(text) + 16) >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def hash_words(texts: list[str]) -> Words:
    plain = [unicodedata.normalize("NFKD", text).casefold() for text in texts]
    codes = np.frombuffer(" ".join([*plain, ""]).encode("utf-32-le", "surrogatepass"), "<u4")
    offsets = np.cumsum([0, *(len(text) + 1 for text in plain)])
    classes = _classes_of(codes)
    if len(accents := np.flatnonzero(classes == _ACCENT)):
        codes, classes = np.delete(codes, accents), np.delete(classes, accents)
        offsets = offsets - np.searchsorted(accents, offsets)
    in_word = classes >= _LETTER
    begins = in_word.copy()
    begins[1:] &= (classes[1:] != _LETTER) | (classes[:-1] != _LETTER)
    starts = np.flatnonzero(begins)
    hashes = (
        np.add.reduceat(_powers(_BASE, len(codes)) * (codes * in_word), starts)
        if len(starts)
        else starts.astype(np.uint64)
    )
    hashes *= _powers(pow(_BASE, -1, 2**64), len(codes))[starts]
    return Words(mixed(hashes), np.searchsorted(starts, offsets), np.maximum(classes[starts] - _LETTER, 1))


class GramHasher:
    """Gives the hash of any stretch of words in constant time, from the running sum of a polynomial."""

    def __init__(self, words: Words) -> None:
        self._sums = np.append(np.uint64(0), np.cumsum(words.hashes * _powers(_BASE, len(words.hashes))))
        self._inverses = _powers(pow(_BASE, -1, 2**64), len(words.hashes))
        self.room = np.repeat(words.bounds[1:], np.diff(words.bounds)) - np.arange(len(words.hashes))  # to a text's end

    def hashes(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts]


def mixed(values: np.ndarray) -> np.ndarray:
    """Spread each bit over all 64, as the last step of MurmurHash3 does."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        values = (values ^ (values >> np.uint64(33))) * np.uint64(factor)
    return values ^ (values >> np.uint64(33))


def _powers(base: int, count: int) -> np.ndarray:
    return np.cumprod(np.full(count, base, np.uint64))


def _classes_of(codes: np.ndarray) -> np.ndarray:
    classes = _classes[codes]
    if not classes.all():
        for code in np.unique(codes[classes == _UNKNOWN]).tolist():
            _classes[code] = _class_of(chr(code))
        return _classes[codes]
    return classes


def _class_of(character: str) -> int:
    category, script = unicodedata.category(character), unicodedata.name(character, "").partition(" ")[0]
    # Only the accents of European scripts are dropped. Other marks, such as Hindi's vowels, tell words apart.
    if "\u0300" <= character <= "\u036f" or script == "VARIATION" or character == "\N{SOFT HYPHEN}":
        return _ACCENT
    return _LETTER + _UNSPACED.get(script, 0) if category[0] in "LNM" else _SEPARATOR
