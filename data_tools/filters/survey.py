"""Reads the corpus, once. That finds every bad record, and decides what is kept, before any shard is written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from data_tools.common.errors import InputError
from data_tools.common.records import Document
from data_tools.common.storage import Store
from data_tools.common.work import Work, key_of
from data_tools.common.workers import Workers
from data_tools.filters.chunks import KeptChunk
from data_tools.filters.curation import Curation
from data_tools.filters.decisions import Decision, Screened, decide
from data_tools.filters.findings import Findings, Inspect
from data_tools.filters.holdout import Holdout
from data_tools.filters.measures import Measured
from data_tools.filters.reading import CorpusReader
from data_tools.filters.screening import Amount, Screener
from data_tools.filters.selection import Selection
from data_tools.filters.stages import Stage, stages_of
from data_tools.filters.stratified import StratifiedHoldout
from data_tools.inputs.choosing import Choices
from data_tools.inputs.corpus import LISTED_BAD_RECORDS, Corpus

# For a split of which nothing is left, by the reason for which documents were left out.
_FIXES = {
    "short": "Lower --min-length.",
    "tie": "Their chosen and rejected answers are equal. Give some that differ.",
    "unwanted": "Their answers are marked `label: false` or `weight: 0`. Give some that are to be learned.",
}


@dataclass(frozen=True)
class Kept:
    """The documents that are kept, as any worker can read them."""

    work: Work
    chunks: list[KeptChunk]
    holdout: Holdout | StratifiedHoldout

    def measured(self) -> Iterator[Measured]:
        """Each document with its size and hashes, under the split of its input."""
        return chain.from_iterable(chunk.measured(self.work) for chunk in self.chunks)

    def documents(self) -> Iterator[Document]:
        """Each document under its final split, after validation data is held out."""
        return self.holdout.apply(self.measured())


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
    found: Findings = field(default_factory=Findings)
    stages: list[Stage] = field(default_factory=list)
    overlap: int = 0  # the training documents whose text is in --val or --test too
    chunks: list[KeptChunk] = field(default_factory=list)
    lines_before: dict[str, int] = field(default_factory=dict)  # by chunk, for those from a span of a file
    work: Work = field(default_factory=lambda: Work(Store("")))

    @property
    def has_dialogues(self) -> bool:
        return self.kind in ("dialogue", "preference")

    @property
    def kept(self) -> Kept:
        return Kept(self.work, self.chunks, self.holdout)

    def documents(self) -> Iterator[Document]:
        """Each kept document with its final split."""
        return self.kept.documents()


@dataclass
class Surveyor:
    corpus: Corpus
    selection: Selection
    val_fraction: float
    val_count: int | None = None
    with_alphabet: bool = False
    curation: Curation = field(default_factory=Curation)
    inspect: Inspect | None = None
    workers: Workers = field(default_factory=lambda: Workers(1))
    work: Work | None = None  # by default in the corpus's scratch folder

    def __post_init__(self) -> None:
        corpus, selection, reading = self.corpus, self.selection, self.corpus.reading
        sources = [source for files in corpus.sources.values() for source in files]
        self._work = self.work or Work(Store(str(sources[0].scratch / "work")))
        settings = [corpus.options, sorted(corpus.extra), reading.chat_pairs, reading.finds_preferences, self.inspect]
        settings += [selection.min_length, selection.dedup, self.curation, self.with_alphabet]
        bare = replace(corpus, sources={}, choices=Choices())
        screener = Screener(
            bare, selection, self.curation, self.inspect, self.with_alphabet, self._work, key_of(*settings)
        )
        self._reader = CorpusReader(corpus, screener, self.workers)

    def samples(self, size: int) -> Iterator[tuple[Kept, bool]]:
        """Growing samples of the corpus, from `size` bytes of training text, and whether each is the whole of it."""
        self._reader.read(Amount(self.selection.max_documents or 0, bytes=size))
        while True:
            decision = self._decide(self.selection)
            is_all = decision.budget_reached or self._reader.is_exhausted
            yield Kept(self._work, decision.chunks, decision.holdout), is_all
            if is_all:
                return
            self._reader.read_more()

    def decide(self, max_size: int | None = None) -> Decision:
        """Read until a budget or the input ends, and decide which documents are kept."""
        selection = replace(self.selection, max_size=max_size or self.selection.max_size)
        self._reader.read(Amount(selection.max_documents or 0, selection.max_size or 0))
        while not (decision := self._decide(selection)).budget_reached and self._reader.read_more():
            pass
        if not decision.budget_reached:
            self._reader.raise_any_error()
        return decision

    def survey(self, max_size: int | None = None) -> Survey:
        """Decide, sum up, and refuse a corpus that cannot be converted."""
        _check(survey := self.summary(max_size))
        if self.corpus.options.label_field:
            _stratify(survey, StratifiedHoldout(self.val_fraction, self.val_count, self.corpus.options.skip_bad))
        else:
            survey.holdout.check()
        return survey

    def summary(self, max_size: int | None = None) -> Survey:
        decision, choices, found = self.decide(max_size), Choices(), Findings()
        choices.add(self.corpus.choices)
        for report in self._reader.reports:
            choices.add(report.choices)
            self.corpus.reading.use.add(report.use)
        by_split = self._reader.findings(decision.chunks)
        for each in by_split.values():
            found.add(each)
        decision.holdout.has_token_files = bool(by_split.get("train", found).token_file)
        return Survey(
            replace(self.corpus, choices=choices),
            self.selection,
            decision.holdout,
            digest=decision.digest,
            bytes=sum(chunk.bytes for chunk in decision.chunks),
            kind=min(found.kinds, default="text"),
            token_file=found.token_file,
            left_out=decision.left_out,
            bad_records=self._reader.bad_records(decision.chunks),
            budget_reached=decision.budget_reached,
            alphabet=found.alphabet,
            has_text_pairs="text pair" in found.kinds,
            found=found,
            stages=stages_of(decision, self.curation, self.selection.dedup),
            overlap=decision.overlap,
            chunks=decision.chunks,
            lines_before=self._reader.lines_before,
            work=self._work,
        )

    def _decide(self, selection: Selection) -> Decision:
        chunks = [
            Screened(each.name, each.split, int(each.kept.documents), each.is_long) for each in self._reader.reports
        ]
        return self.workers.call(
            decide, self._work, chunks, selection, self.curation.finds_near_copies, self.val_fraction
        )


def _check(survey: Survey) -> None:
    corpus, kinds, splits = survey.corpus, survey.found.kinds, {each.split for each in survey.chunks if each.documents}
    if len(kinds) > 1:
        both = "single texts and pairs of texts" if corpus.options.label_field else "plain text and pairs or chats"
        both = "preference pairs and other records" if "preference" in kinds else both
        raise InputError(f"The input holds both {both}, whose rows differ. Convert them separately.")
    for split in (split for split in corpus.splits if split not in splits):
        fix = next((fix for reason, fix in _FIXES.items() if survey.left_out[reason]), "Give files that hold text.")
        if dropped := [f"{stage.name} {stage.summary()}" for stage in survey.stages if stage.lost and split == "train"]:
            fix = f"Curation has left none: {'; '.join(dropped)}. Loosen or remove those flags."
        fix += f" The first bad one: {survey.bad_records[0]}." if survey.bad_records else ""
        raise InputError(f"There are no documents for the {split} split in {corpus.describe(split)}. {fix}")


def _stratify(survey: Survey, holdout: StratifiedHoldout) -> None:
    for document in survey.kept.measured():
        holdout.count(document)
    holdout.check()
    survey.holdout, survey.kind, survey.labels, survey.overlap = holdout, "labelled", holdout.labels, holdout.overlap
    survey.left_out["bad"] += len(holdout.unknown)
    survey.left_out["duplicate"] += holdout.leaks
    survey.bad_records += holdout.unknown[:LISTED_BAD_RECORDS]
