"""The first pass over the corpus. It finds every bad record and plans the split, before anything is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from data_tools.common.errors import InputError
from data_tools.common.progress import byte_progress
from data_tools.common.records import AnyDialogue, Document, Labelled, Preference, Record, TokenFile, texts
from data_tools.filters.holdout import Holdout
from data_tools.filters.selection import FilteredCorpus, Selection
from data_tools.filters.stratified import StratifiedHoldout
from data_tools.inputs.corpus import LISTED_BAD_RECORDS, Corpus

# For a split of which nothing is left, by the reason for which documents were left out.
_FIXES = {
    "short": "Lower --min-length.",
    "tie": "Their chosen and rejected answers are equal. Give some that differ.",
    "unwanted": "Their answers are marked `label: false` or `weight: 0`. Give some that are to be learned.",
}


@dataclass
class Survey:
    corpus: Corpus
    selection: Selection
    holdout: Holdout | StratifiedHoldout
    digest: str = ""
    bytes: int = 0
    kind: str = "text"
    token_file: str | None = None  # the name of one, if there are any
    left_out: dict[str, int] = field(default_factory=dict)
    bad_records: list[str] = field(default_factory=list)
    budget_reached: bool = False
    labels: list[str] = field(default_factory=list)
    alphabet: set[str] = field(default_factory=set)
    has_text_pairs: bool = False

    def documents(self) -> Iterator[Document]:
        """Read the corpus again, and yield each kept document with its final split."""
        return self.holdout.apply(FilteredCorpus(self.corpus, self.selection, expected_digest=self.digest))


def survey_corpus(
    corpus: Corpus,
    selection: Selection,
    val_fraction: float,
    val_count: int | None,
    with_alphabet: bool,
    observe: Callable[[Record], None] | None = None,
) -> Survey:
    """`observe` is shown each document that is kept."""
    is_labelled = bool(corpus.options.label_field)
    holdout = (
        StratifiedHoldout(val_fraction, val_count, corpus.options.skip_bad) if is_labelled else Holdout(val_fraction)
    )
    survey = Survey(corpus, selection, holdout)
    splits, kinds = set(), set()
    with byte_progress("Reading", corpus.size) as advance:
        kept = FilteredCorpus(corpus, selection, advance)
        for document in kept:
            survey.bytes += document.bytes
            splits.add(document.split)
            kinds.add(_kind(document.record))
            if len(kinds) > 1:
                both = "single texts and pairs of texts" if is_labelled else "plain text and pairs or chats"
                both = "preference pairs and other records" if "preference" in kinds else both
                raise InputError(f"The input holds both {both}, whose rows differ. Convert them separately.")
            if observe:
                observe(document.record)
            if isinstance(document.record, TokenFile):
                survey.token_file = document.record.name
            if document.split == "train" or is_labelled:
                survey.holdout.count(document)
            if with_alphabet:
                for text in texts(document.record):
                    survey.alphabet.update(text)

    for split in corpus.splits:
        if split not in splits:
            fix = next((fix for reason, fix in _FIXES.items() if kept.left_out[reason]), "Give files that hold text.")
            fix += f" The first bad one: {kept.bad_records[0]}." if kept.bad_records else ""
            raise InputError(f"There are no documents for the {split} split in {corpus.describe(split)}. {fix}")
    survey.holdout.check()
    survey.has_text_pairs, survey.kind = "text pair" in kinds, kinds.pop()
    survey.digest, survey.budget_reached = kept.digest, kept.budget_reached
    survey.left_out, survey.bad_records = kept.left_out, kept.bad_records
    if isinstance(holdout, StratifiedHoldout):
        survey.kind, survey.labels = "labelled", holdout.labels
        survey.left_out["bad"] += len(holdout.unknown)
        survey.left_out["duplicate"] += holdout.leaks
        survey.bad_records += holdout.unknown[:LISTED_BAD_RECORDS]
    return survey


def _kind(record: Record) -> str:
    if isinstance(record, Labelled) and record.second_text is not None:
        return "text pair"
    if isinstance(record, Preference):
        return "preference"
    return "dialogue" if isinstance(record, AnyDialogue) else "text"
