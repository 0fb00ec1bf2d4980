"""The quality rules of Gopher, C4 and FineWeb. They suit English prose, and not code or other languages.

Each filter's fields are its thresholds. It is called with a text, and gives the text to keep or raises `Dropped`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from data_tools.filters.words import PUNCTUATION, SENTENCE_ENDS, count_sentences, words_of

_LETTER = re.compile(r"[^\W\d_]")
_ELLIPSES = ("...", "…")
_C4_ENDS = tuple(".?!\"'")
_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_NOTICE = re.compile(r"terms of use|(privacy|cookie) policy|use(s| of)? cookies")


class Dropped(Exception):
    """Its argument names the threshold that a document has failed."""


class _Thresholds:
    def _require(self, name: str, value: float) -> None:
        limit = getattr(self, name)
        if value < limit if name.startswith("min_") else value > limit:
            raise Dropped(name)


@dataclass(frozen=True)
class Gopher(_Thresholds):
    min_words: float = 50
    max_words: float = 100_000
    min_word_length: float = 3  # on average
    max_word_length: float = 10
    max_hashes: float = 0.1  # for each word
    max_ellipses: float = 0.1
    max_bullet_lines: float = 0.9  # a share, as are the next two
    max_ellipsis_lines: float = 0.3
    min_alphabetic_words: float = 0.8
    min_stop_words: float = 2  # different ones
    stop_words: tuple[str, ...] = ("the", "be", "to", "of", "and", "that", "have", "with")

    def __call__(self, text: str) -> str:
        words, lines = words_of(text), [line.strip() for line in text.splitlines()]
        lengths = [len(word) for word in words if word.strip(PUNCTUATION)]
        self._require("min_words", len(lengths))
        self._require("max_words", len(lengths))
        self._require("min_word_length", mean := _share(sum(lengths), lengths))
        self._require("max_word_length", mean)
        self._require("max_hashes", _share(text.count("#"), words))
        self._require("max_ellipses", _share(sum(map(text.count, _ELLIPSES)), words))
        self._require("max_bullet_lines", _share(sum(line.startswith(("•", "-")) for line in lines), lines))
        self._require("max_ellipsis_lines", _share(sum(line.endswith(_ELLIPSES) for line in lines), lines))
        alphabetic = sum(1 for word in words if word.isalpha() or _LETTER.search(word))
        self._require("min_alphabetic_words", _share(alphabetic, words))
        self._require("min_stop_words", len(set(self.stop_words).intersection(words)))
        return text


@dataclass(frozen=True)
class Repetition(_Thresholds):
    max_repeated_paragraphs: float = 0.3  # a share of the paragraphs
    max_repeated_paragraph_characters: float = 0.2
    max_repeated_lines: float = 0.3
    max_repeated_line_characters: float = 0.2
    max_top_2_gram: float = 0.2  # the share of the characters that are in the most frequent one
    max_top_3_gram: float = 0.18
    max_top_4_gram: float = 0.16
    max_repeated_5_grams: float = 0.15  # the share of the characters that are in repeats
    max_repeated_6_grams: float = 0.14
    max_repeated_7_grams: float = 0.13
    max_repeated_8_grams: float = 0.12
    max_repeated_9_grams: float = 0.11
    max_repeated_10_grams: float = 0.1

    def __call__(self, text: str) -> str:
        for unit, pieces in {"paragraph": re.split(r"\n\n+", text.strip()), "line": re.split(r"\n+", text)}.items():
            count, characters = _repeats(pieces)
            self._require(f"max_repeated_{unit}s", _share(count, pieces))
            self._require(f"max_repeated_{unit}_characters", _share(characters, text))
        words = words_of(text)
        *short, fives = _gram_counts(words, 5)
        for n, counts in enumerate(short, start=2):
            if len(counts):
                top = " ".join(words[(first := counts.argmax()) : first + n])
                self._require(f"max_top_{n}_gram", _share(counts[first] * len(top), text))
        starts = np.flatnonzero(fives > 1).tolist()  # only there can a longer n-gram be repeated
        for n in range(5, 11):
            self._require(f"max_repeated_{n}_grams", _share(_in_repeated_grams(words, starts, n), text))
        return text


@dataclass(frozen=True)
class C4(_Thresholds):
    """It also removes lines: those that are no sentences, and notices about JavaScript, cookies and terms."""

    min_sentences: float = 5
    min_line_words: float = 3
    max_word_length: float = 1000
    max_curly_brackets: float = 0
    max_lorem_ipsum: float = 0

    def __call__(self, text: str) -> str:
        kept, counts = [], Counter[str]()
        for whole in text.splitlines():
            words, line = whole.split(), _CITATION.sub("", whole.strip())
            is_sentence = line.endswith(_C4_ENDS) and not line.endswith("...") and len(words) >= self.min_line_words
            if is_sentence and max(map(len, words)) <= self.max_word_length:
                lower = line.lower()
                counts["max_lorem_ipsum"] += lower.count("lorem ipsum")
                if "javascript" not in lower:
                    counts["max_curly_brackets"] += line.count("{")
                    kept += [] if _NOTICE.search(lower) else [line]
        for name, count in counts.items():
            self._require(name, count)
        enough = (count for count in accumulate(map(count_sentences, kept)) if count >= self.min_sentences)
        self._require("min_sentences", next(enough, 0))
        return "\n".join(kept).strip()


@dataclass(frozen=True)
class FineWeb(_Thresholds):
    min_punctuated_lines: float = 0.12  # the share that end as a sentence does
    max_short_lines: float = 0.67
    short_line_length: float = 30
    max_repeated_line_characters: float = 0.01
    max_line_breaks: float = 0.3  # for each word

    def __call__(self, text: str) -> str:
        lines, breaks = list(filter(str.strip, text.split("\n"))), text.count("\n")
        self._require("min_punctuated_lines", _share(sum(line.endswith(SENTENCE_ENDS) for line in lines), lines))
        self._require("max_short_lines", _share(sum(len(line) <= self.short_line_length for line in lines), lines))
        self._require("max_repeated_line_characters", _repeats(lines)[1] / max(1, len(text) - breaks))
        self._require("max_line_breaks", _share(breaks, words_of(text)))
        return text


FILTERS = {"gopher": Gopher, "repetition": Repetition, "c4": C4, "fineweb": FineWeb}


def switched_off(name: str) -> float:
    """The value of a threshold that nothing fails."""
    return math.inf if name.startswith("max_") else 0


def _share(count: int, whole: Sequence[object]) -> float:
    return count / max(1, len(whole))


def _repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters those repeats have."""
    different = set(pieces)
    return len(pieces) - len(different), sum(map(len, pieces)) - sum(map(len, different))


def _gram_counts(words: list[str], longest: int) -> Iterator[np.ndarray]:
    """For each n from 2, how often the n-gram that begins at each word occurs in the text."""
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    grams = singles = np.fromiter(map(numbers.__getitem__, words), np.int64, len(words))
    for n in range(1, longest):
        _, grams, counts = np.unique(grams[:-1] * len(numbers) + singles[n:], return_inverse=True, return_counts=True)
        yield counts[grams]


def _in_repeated_grams(words: list[str], starts: list[int], n: int) -> int:
    """The characters in n-grams that repeat an earlier one, without spaces. No word counts twice."""
    seen, characters, free = set(), 0, 0
    for start in starts:
        if free <= start <= len(words) - n:
            if (gram := "".join(words[start : start + n])) in seen:
                characters, free = characters + len(gram), start + n
            seen.add(gram)
    return characters
