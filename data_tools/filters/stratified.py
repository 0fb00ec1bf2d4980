"""The split stage for labelled rows: finds the classes, and holds out a stratified sample."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.records import Document, Labelled
from data_tools.filters.classes import check_classes
from data_tools.filters.measures import Measured

log = logging.getLogger(__name__)


@dataclass
class StratifiedHoldout:
    """Holds out from each class in proportion, by a hash of the text, and leaves each at least one row to train on.

    Rows of the inputs after the first are never held out, and are dropped if they repeat a held-out text.
    Call `count` with every document, then `check`, then `apply`. The `lots` fields hold the hashes of texts.
    """

    fraction: float
    rows: int | None = None
    skip_bad: bool = False
    lots: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by label, of the first input
    extra_lots: list[float] = field(default_factory=list)
    held_lots: set[float] = field(default_factory=set)
    unknown: list[str] = field(default_factory=list)
    sizes: Counter[str] = field(default_factory=Counter)  # the training rows of each label
    overlap: int = 0  # the rows of the first input whose text is in --val or --test too

    def count(self, document: Measured) -> None:
        record = document.record
        assert isinstance(record, Labelled)
        if document.split == "train":
            self.sizes[record.label] += 1
            hashes = self.lots[record.label]  # which also registers the label
            (self.extra_lots if record.is_extra else hashes).append(document.lot)
        elif record.label in self.lots:
            self.held_lots.add(document.lot)
        else:
            self.unknown.append(f"{record.where}: no training row has the label '{record.label}'")
            if not self.skip_bad:
                guess = did_you_mean(record.label, self.lots) if len(self.lots) < 20 else ""
                raise InputError(f"{self.unknown[-1]}. {guess} Correct it, or pass --skip-bad to leave out such rows.")

    @property
    def method(self) -> str | None:
        return "stratified" if self.fraction or self.rows else None

    @property
    def labels(self) -> list[str]:
        are_numbers = all(label.removeprefix("-").isdecimal() for label in self.lots)
        return sorted(self.lots, key=int) if are_numbers else sorted(self.lots)

    @property
    def leaks(self) -> int:
        return sum(value in self.held_lots for value in self.extra_lots)

    def check(self) -> None:
        self.overlap = sum(value in self.held_lots for hashes in self.lots.values() for value in hashes)
        if len(self.lots) < 2:
            raise InputError(f"Every training row has the label '{self.labels[0]}'. Check --label-field.")
        check_classes(self.sizes)
        self.held_lots |= self._chosen
        if self.extra_lots:
            log.info(f"Training rows from the inputs after the first: {len(self.extra_lots) - self.leaks:,}")
        if only_extra := [label for label in self.labels if not self.lots[label]]:
            log.warning(
                f"Only the inputs after the first have these labels, so none of their rows is held out: "
                f"{', '.join(only_extra)}. Check their spelling, or give all files as one folder or quoted pattern."
            )

    def apply(self, documents: Iterable[Measured]) -> Iterator[Document]:
        for split, record, *_, value in documents:
            assert isinstance(record, Labelled)
            if record.label in self.lots and not (record.is_extra and value in self.held_lots):
                yield Document("val" if split == "train" and value in self._chosen else split, record)

    @cached_property
    def _chosen(self) -> set[float]:
        if not self.method:
            return set()
        wanted = self.rows or max(1, round(self.fraction * sum(map(len, self.lots.values()))))
        # Each class spreads its rows evenly from 0 to 1, so the earliest of all are a proportional sample.
        ranked = [sorted(set(hashes)) for hashes in self.lots.values()]
        places = sorted(((n + 0.5) / len(hashes), value) for hashes in ranked for n, value in enumerate(hashes[:-1]))
        if wanted > len(places):
            raise InputError(
                f"Holding out {wanted:,} rows would leave a class with none to train on; {len(places):,} can be "
                "spared. Lower --val-count or --val-fraction, or give --val."
            )
        return {value for _, value in places[:wanted]}
