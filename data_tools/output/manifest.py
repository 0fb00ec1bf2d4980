"""The manifest: what a folder of shards holds. It is written last, so its presence means that they are complete."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER
from data_tools.filters.stages import Stage
from data_tools.filters.survey import Survey
from data_tools.tokenizing.tokenizer import FastTokenizer, fingerprint, full_fingerprint, token_dtype, vocab_size

FORMAT_VERSION = 2
PREFERENCE_VERSION = 3  # only shards of preferences have it, which an earlier reader would take for their chosen half
CURATED_VERSION = 4  # only manifests with `stages` or `overlap` have it
SPLITS = ("train", "val", "test")
FILENAME = "manifest.json"
UNFINISHED = "unfinished.json"  # the journal of a conversion that is under way, or was stopped


@dataclass(frozen=True)
class Split:
    documents: int
    tokens: int  # with each document's EOS, without padding
    bytes: int  # of the documents' text, in UTF-8
    rows: int
    document_tokens: dict[str, int] = field(default_factory=dict)  # min, median, p95 and max
    longer_than_a_row: int = 0  # documents
    dropped: int = 0  # dialogues, as too long. They count nowhere else
    truncated: int = 0  # dialogues
    label_counts: list[int] = field(default_factory=list)  # the rows of each label


@dataclass(frozen=True)
class TokenizerInfo:
    name: str  # as the user gave it
    fingerprint: str  # of the vocabulary
    vocab_size: int
    eos_id: int
    bos_id: int | None = None  # if documents begin with one
    full_fingerprint: str | None = None  # of the rules and the chat template too. Format 1 has none


def describe_tokenizer(name: str, tokenizer: FastTokenizer, bos_id: int | None) -> TokenizerInfo:
    sizes = vocab_size(tokenizer), tokenizer.eos_token_id
    mark = fingerprint(tokenizer)
    return TokenizerInfo(name, mark, *sizes, bos_id, full_fingerprint(tokenizer, mark))


@dataclass(frozen=True)
class Manifest:
    """Each row has `tokens`, an ndarray of `seq_len` ids, and `length`, the count of those that are not padding.

    Rows of the kind "dialogue" also have `flags`, with the bits of `data_tools.tokenizing.dialogues` for each id, and
    so has text in which an EOS need not end a document. Those of the kind "labelled" hold one text, and its `label`:
    an index into `labels`. If they hold `text_pairs`, `first_length` counts the tokens of the first segment.
    A row of the kind "preference" is one chosen dialogue, with the other in `rejected_tokens`, `rejected_length`
    and `rejected_flags`.
    """

    seq_len: int
    dtype: str
    tokenizer: TokenizerInfo
    splits: dict[str, Split]
    settings: dict[str, Any]
    format_version: int = FORMAT_VERSION
    skipped_files: int = 0
    empty_documents: int = 0
    short_documents: int = 0
    duplicate_documents: int = 0
    bad_records: int = 0
    budget_reached: bool = False
    kind: str = "text"
    engine: str = "tokenizers"  # the library that made the ids
    labels: list[str] = field(default_factory=list)
    text_pairs: bool = False
    unwanted_dialogues: int = 0  # with no answer to learn
    spelled_special_tokens: dict[str, int] = field(default_factory=dict)  # how often the texts hold each
    equal_pairs: int = 0  # preferences whose two answers are the same
    stages: list[Stage] = field(default_factory=list)  # of curation
    overlap: int = 0  # training documents whose text is in --val or --test too

    @property
    def longest_document(self) -> int:
        """The tokens of the longest document, or 0 if that is not known. Both dialogues of a preference count."""
        return max((split.document_tokens.get("max", 0) for split in self.splits.values()), default=0)

    def write(self, shards: Store) -> None:
        fields = asdict(self)
        if self.format_version < PREFERENCE_VERSION:
            del fields["equal_pairs"]
        if self.format_version < CURATED_VERSION:
            del fields["stages"], fields["overlap"]
        (shards / FILENAME).write(json.dumps(fields, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, shards: Store) -> "Manifest":
        file = shards / FILENAME
        try:
            fields = json.loads(file.read())
            if fields["format_version"] > CURATED_VERSION:
                raise InputError(
                    f"{file} has format version {fields['format_version']}, and this composer-lm reads up to "
                    f"{CURATED_VERSION}. Upgrade composer-lm."
                )
            fields["tokenizer"] = TokenizerInfo(**fields["tokenizer"])
            fields["splits"] = {name: Split(**split) for name, split in fields["splits"].items()}
            fields["stages"] = [Stage(**stage) for stage in fields.get("stages", [])]
            return cls(**fields)
        except FileNotFoundError:
            if any(name.startswith((UNFINISHED, WORK_FOLDER)) for name in shards.files()):
                raise InputError(
                    f"There are no finished shards at {shards}: their conversion is unfinished. If it was stopped, "
                    "run the same command again, and it resumes."
                ) from None
            raise InputError(
                f"There are no finished shards at {shards}: it has no {FILENAME}. Make them with:\n"
                f"  composer-lm convert CORPUS --out {shards} --tokenizer bpe:4096 --seq-len 256"
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{file} is damaged, or is another program's ({error!r}). Convert the corpus again."
            ) from None


def manifest_of(
    survey: Survey, info: TokenizerInfo, splits: dict[str, Split], settings: dict[str, Any], engine: str
) -> Manifest:
    """The manifest of a finished conversion, in the lowest format version that can express it."""
    version = PREFERENCE_VERSION if survey.kind == "preference" else FORMAT_VERSION
    return Manifest(
        seq_len=settings["seq_len"],
        dtype=token_dtype(info.vocab_size),
        tokenizer=info,
        splits=splits,
        settings=settings | json.loads(json.dumps(asdict(survey.corpus.options))),  # as they will be read back
        format_version=CURATED_VERSION if survey.stages or survey.overlap else version,
        skipped_files=survey.corpus.skipped_files + survey.corpus.choices.skipped,
        empty_documents=survey.left_out["empty"],
        short_documents=survey.left_out["short"],
        duplicate_documents=survey.left_out["duplicate"],
        bad_records=survey.left_out["bad"],
        budget_reached=survey.budget_reached,
        kind=survey.kind,
        engine=engine,
        labels=survey.labels,
        text_pairs=survey.has_text_pairs,
        unwanted_dialogues=survey.left_out["unwanted"],
        spelled_special_tokens=dict(survey.found.spelled),
        equal_pairs=survey.left_out["tie"],
        stages=survey.stages,
        overlap=survey.overlap,
    )
