"""The stages that judge a training document by itself: the filters and decontamination. They also take its MinHash."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_tools.common.errors import InputError, Unusable
from data_tools.common.records import LongText, Record, TokenFile, texts
from data_tools.filters import minhash
from data_tools.filters.contamination import Benchmarks
from data_tools.filters.grams import GramHasher, blocks_of, hash_words
from data_tools.filters.quality import Dropped
from data_tools.filters.specs import Filter
from data_tools.inputs import plain_text

DECONTAMINATE = "decontaminate"
Reason = tuple[str, str]  # a stage, and why it has dropped a document


@dataclass(frozen=True)
class Curation:
    filters: tuple[Filter, ...] = ()
    benchmarks: Benchmarks | None = None
    minhash_version: int | None = None  # under --near-dedup

    def __bool__(self) -> bool:
        return bool(self.filters or self.benchmarks or self.finds_near_copies)

    @property
    def finds_near_copies(self) -> bool:
        return self.minhash_version is not None

    def check_it_applies(self, record: Record) -> None:
        flags = "--filter, --near-dedup and --decontaminate"
        if isinstance(record, TokenFile):
            raise InputError(f"{flags} are for text, and {record.name} holds ids. Leave them out.")
        if isinstance(record, LongText) or (isinstance(record, str) and len(record) > plain_text.LONG_TEXT):
            cause = f"it is one document of over {plain_text.LONG_TEXT:,} characters, which is the limit for {flags}"
            raise Unusable(cause, "Divide it, as with --split-on blank-lines or --separator")

    def filter(self, record: Record) -> tuple[Record, Reason | None, int]:
        """The record to keep or the reason to drop it, and a bit for each filter that has changed its text."""
        text, editors = text_of(record), 0
        for number, each in enumerate(self.filters):
            try:
                new = each.apply(text)
            except Dropped as dropped:
                return record, (each.name, dropped.args[0]), editors
            if new != text and not isinstance(record, str):
                raise InputError(f"--filter {each.name} changes texts, so it is for plain documents. Leave it out.")
            if not new:
                return record, (each.name, "nothing left"), editors
            text, editors = new, editors | (new != text) << number
        return text if editors else record, None, editors

    def compare(self, records: Sequence[Record], is_training: bool) -> tuple[list[Reason | None], np.ndarray]:
        """For each record, the benchmark that contaminates it, if any, and its MinHash bands, if they are wanted."""
        reasons: list[Reason | None] = []
        bands = [np.empty((0, minhash.BANDS), np.uint64)]
        benchmarks = self.benchmarks if is_training else None
        for block in blocks_of(map(text_of, records)) if benchmarks or self.finds_near_copies else ():
            words = hash_words(block)
            grams = GramHasher(words)
            if benchmarks:
                choices = [*((DECONTAMINATE, name) for name in benchmarks.names), None]
                reasons += [choices[number] for number in benchmarks.first_found(words, grams).tolist()]
            if self.finds_near_copies:
                bands.append(minhash.band_hashes(block, words, grams))
        return reasons or [None] * len(records), np.concatenate(bands)


def text_of(record: Record) -> str:
    """A record as one string, so that a dialogue's messages, or the texts of a labelled pair, are judged together."""
    return record if isinstance(record, str) else ("" if isinstance(record, LongText) else "\n").join(texts(record))
