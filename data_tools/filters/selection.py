"""The filter stage: drops empty, short and duplicate documents and unwanted answers, and stops at the budget."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import xxhash

from data_tools.common.errors import InputError
from data_tools.common.records import Answered, Conversation, Preference, TokenFile, dialogues_in, slice_record, texts
from data_tools.filters.measures import Measured, measure
from data_tools.inputs.corpus import Corpus


@dataclass(frozen=True)
class Selection:
    """The settings of the filters. The budgets apply to the training input, before any of it is held out."""

    dedup: bool = False
    min_length: int = 0
    max_documents: int | None = None
    max_size: int | None = None  # in the units of `Measured.size`


class FilteredCorpus:
    """One pass over the documents that the filters keep. It hashes them, and counts those that it leaves out."""

    def __init__(
        self,
        corpus: Corpus,
        selection: Selection,
        on_read: Callable[[int], object] | None = None,
        expected_digest: str = "",
    ) -> None:
        self._corpus, self._selection, self._on_read = corpus, selection, on_read
        self._digest, self._expected_digest = xxhash.xxh3_128(), expected_digest
        self.left_out: Counter[str] = Counter()
        self.bad_records: list[str] = []
        self.budget_reached = False

    @property
    def digest(self) -> str:
        """A hash of the documents so far. It stays the same when files are moved or saved in another format."""
        return self._digest.hexdigest()

    def __iter__(self) -> Iterator[Measured]:
        for split, sources in self._corpus.sources.items():
            inputs = replace(self._corpus, sources={split: sources})  # one at a time, so that one split can stop early
            documents = self._filtered(inputs)
            for document in self._within_budget(documents) if split == "train" else documents:
                self._digest.update(split.encode() + document.digest)
                yield document
            self.left_out["bad"] += inputs.bad_count
            self.bad_records += inputs.bad_records
        if self._expected_digest and self.digest != self._expected_digest:
            raise InputError("The input changed during the conversion. Once it is final, run again with --overwrite.")

    def _filtered(self, inputs: Corpus) -> Iterator[Measured]:
        seen: set[bytes] = set()
        for split, record in inputs.documents(self._on_read):
            document = measure(split, record)
            if reason := self._reason_to_drop(document, seen):
                self.left_out[reason] += 1
            else:
                yield document

    def _within_budget(self, documents: Iterator[Measured]) -> Iterator[Measured]:
        room = self._selection.max_size
        for count, document in enumerate(documents, 1):
            if room is not None:
                if document.size > room:
                    document = measure(document.split, slice_record(document.record, 0, room))
                room -= document.size
            yield document
            if count == self._selection.max_documents or room == 0:
                self.budget_reached = True
                return

    def _reason_to_drop(self, document: Measured, seen: set[bytes]) -> str | None:
        record, dedup, min_length = document.record, self._selection.dedup, self._selection.min_length
        if isinstance(record, TokenFile) and (dedup or min_length):
            raise InputError(f"--dedup and --min-length are for text, and {record.name} holds ids. Leave them out.")
        if not document.size:
            return "empty"
        if isinstance(record, Preference) and record.is_tie:
            return "tie"
        if any(isinstance(each, Conversation) and not each.scored for each in dialogues_in(record)):
            return "unwanted"
        if min_length > (sum(map(len, texts(record))) if isinstance(record, Answered) else document.size):
            return "short"
        if dedup:
            if document.digest in seen:
                return "duplicate"
            seen.add(document.digest)
        return None
