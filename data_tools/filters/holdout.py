"""The split stage for text and dialogues: chooses what is held out for validation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from data_tools.common.errors import InputError
from data_tools.common.records import Document, TokenFile, slice_record
from data_tools.filters.measures import Measured

# With fewer documents than this expected on either side, chance would set the size of the split.
FEWEST_DOCUMENTS = 5


@dataclass
class Holdout:
    """Splits by a hash of each document, so that copies share a split. With too few, it holds out the text's end.

    Call `count` or `count_all` with every training document, then `check`, then `apply`.
    """

    fraction: float
    documents: int = 0
    size: int = 0
    chosen: int = 0
    has_token_files: bool = False

    def count(self, document: Measured) -> None:
        self.count_all(np.array([document.size]), np.array([document.lot]))
        self.has_token_files |= isinstance(document.record, TokenFile)

    def count_all(self, sizes: np.ndarray, hashes: np.ndarray) -> None:
        self.documents += len(sizes)
        self.size += int(sizes.sum())
        self.chosen += int((hashes < self.fraction).sum())

    @property
    def method(self) -> str | None:
        if not self.fraction:
            return None
        expected = self.documents * min(self.fraction, 1 - self.fraction)
        is_enough = expected >= FEWEST_DOCUMENTS and 0 < self.chosen < self.documents
        return "hash" if is_enough and not self.has_token_files else "tail"

    def check(self) -> None:
        if self.method == "tail" and not self._tail_start():
            raise InputError(
                f"--val-fraction {self.fraction} leaves nothing to train on, as the input has a length of "
                f"{self.size}. Give more of it, or --val-fraction 0."
            )

    def apply(self, documents: Iterable[Measured], before: int = 0) -> Iterator[Document]:
        """Yield each document with its final split. Holding out the end of the text may cut one document in two.

        `before` is the size of the training documents that come before these.
        """
        method, before_tail = self.method, max(0, self._tail_start() - before)
        for document in documents:
            split, record, size = document.split, document.record, document.size
            if split == "train" and method == "tail":
                if before_tail:
                    yield Document("train", slice_record(record, 0, before_tail))
                if before_tail < size:
                    yield Document("val", slice_record(record, before_tail, size))
                before_tail = max(0, before_tail - size)
            elif split == "train" and document.lot < self.fraction:
                yield Document("val", record)
            else:
                yield Document(split, record)

    def _tail_start(self) -> int:
        return int(self.size * (1 - Fraction(str(self.fraction))))  # in floats, 1000 * (1 - 0.07) < 930
