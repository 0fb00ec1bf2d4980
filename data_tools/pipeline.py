"""A conversion from end to end.

`convert` surveys the corpus, to find every problem before anything is written. `_run_stages` then reads it again.
"""

import inspect
import json
import logging
import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from data_tools.common.cores import usable_cores
from data_tools.common.errors import Failure, InputError
from data_tools.common.options import DEFAULT_VAL_FRACTION, ConvertOptions
from data_tools.common.progress import byte_progress
from data_tools.common.records import Document
from data_tools.common.storage import Store
from data_tools.filters.selection import FilteredCorpus, Selection
from data_tools.filters.survey import Survey
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions
from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.manifest import Manifest, Split, TokenizerInfo
from data_tools.output.packing import pack
from data_tools.output.writing import write_shards
from data_tools.tokenizing.encoding import Encoded, Encoder
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.executors import EncodeAll, executor
from data_tools.tokenizing.preparation import Preparer
from data_tools.tokenizing.tokenizer import FastTokenizer, fingerprint, token_dtype, vocab_size

log = logging.getLogger(__name__)

_TOO_LONG = {
    "dialogue": "Dialogues longer than --seq-len, which continue in the next row without their context",
    "labelled": "Texts truncated to --seq-len",
}


def _run_stages(
    survey: Survey, tokenizer: FastTokenizer, info: TokenizerInfo, encode_all: EncodeAll, out: Store, journal: Journal
) -> dict[str, Split]:
    """The stages, in order. Each is a lazy iterator over the one before it, so memory does not grow with the corpus."""
    seq_len = journal.settings["seq_len"]
    corpus = survey.corpus  # read
    kept = FilteredCorpus(corpus, survey.selection, expected_digest=survey.digest)  # filter
    documents = survey.holdout.apply(kept)  # split
    if survey.kind == "labelled":  # one text a row, so a single step tokenizes and packs
        return write_shards(pack_labelled(documents, survey.labels, tokenizer, seq_len), out, journal, seq_len)
    batches = _tokenize(documents, Encoder(tokenizer, journal.engine), encode_all, journal, survey.bytes)  # tokenize
    shards = pack(batches, journal, seq_len, info)  # pack
    with closing(batches):  # so that a failure stops the tokenizing workers at once
        return write_shards(shards, out, journal, seq_len)  # write


def convert(inputs: Sequence[str], out: str, **flags: Any) -> Manifest:
    """Convert a corpus to shards at `out`, a folder or a URL. The keywords are the converter's flags.

    Nothing at `out` is touched until all the input has been read once and the tokenizer is ready.
    """
    read_flags = {field.name: flags.pop(field.name) for field in fields(ReadOptions) if field.name in flags}
    options, read_options = ConvertOptions(inputs, out, **flags), ReadOptions(**read_flags)
    if read_options.label_field and (options.max_tokens or options.scheduler):
        raise InputError("--max-tokens and --scheduler are for packed text, not for labelled rows. Leave them out.")
    if options.val_count and not read_options.label_field:
        raise InputError("--val-count is for labelled rows. Give --val-fraction instead, or --label-field.")
    destination, workers = Destination(str(out)), options.workers or usable_cores()
    if options.overwrite:
        destination.refuse_foreign_files()

    with tempfile.TemporaryDirectory(prefix="composer-lm-") as scratch, executor(workers, options.scheduler) as encode:
        by_split = {"train": inputs, "val": options.val or [], "test": options.test or []}
        corpus = Corpus.find(by_split, read_options, destination.owns, Path(scratch))
        settings = _settings(options, corpus)
        finished = None if options.overwrite else destination.earlier_conversion()
        earlier = None if options.overwrite else finished or destination.journal
        if earlier:  # before the survey, which can take long
            destination.require_same(earlier.settings, settings)

        selection = Selection(options.dedup, options.min_length, options.max_documents)
        name, train_like = options.tokenizer or options.tokenizer_like or "", options.tokenizer is None
        preparer = Preparer(
            corpus,
            selection,
            options.max_tokens,
            settings["val_fraction"],
            name,
            train_like,
            workers,
            options.val_count,
        )
        survey = preparer.run_survey()
        settings |= {"val_method": survey.holdout.method, "input_digest": survey.digest}
        _warn_of_left_out(survey)
        if earlier:
            destination.require_same(earlier.settings, settings)
            if preparer.pretrained is not None:
                before = earlier.tokenizer.fingerprint if isinstance(earlier, Manifest) else earlier.fingerprint
                destination.require_same({"vocabulary": before}, {"vocabulary": fingerprint(preparer.pretrained)})
        if finished:
            if destination.journal:  # an earlier run was killed just after it wrote the manifest
                destination.drop_journal()
            log.info(f"{out} is up to date: the input and the settings are unchanged.")
            return finished

        destination.store.check_writable()
        try:
            return _write(survey, preparer.make_tokenizer(survey), settings, destination, encode, Path(scratch))
        except OSError as error:
            raise Failure(
                f"Cannot write the shards for {out}: {error}. Fix that, and run the same command to resume."
            ) from None


# So that `help(convert)` and notebooks list the flags.
convert.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(ConvertOptions).parameters.values(), inspect.signature(convert).parameters["flags"]]
)


def _settings(options: ConvertOptions, corpus: Corpus) -> dict[str, Any]:
    """The flags that decide the output. A conversion is resumed or reused only if they are unchanged."""
    fraction, has_val = options.val_fraction, "val" in corpus.splits
    if options.val_count and (fraction is not None or has_val):
        raise InputError("--val-count, --val-fraction and --val each say what to validate on. Give one of them.")
    if has_val and fraction is not None:
        raise InputError(f"--val-fraction and {corpus.describe('val')} both say what to validate on. Give one of them.")
    if fraction is None:
        fraction = 0.0 if options.val_count or has_val else DEFAULT_VAL_FRACTION
    tokenizer = options.tokenizer or f"like:{options.tokenizer_like}"
    as_given = ["val_count", "max_documents", "max_tokens", "dedup", "min_length"]
    settings = {"tokenizer": tokenizer, "seq_len": options.seq_len, "val_fraction": fraction}
    return settings | {name: getattr(options, name) for name in as_given}


def _write(
    survey: Survey,
    tokenizer: FastTokenizer,
    settings: dict[str, Any],
    destination: Destination,
    encode_all: EncodeAll,
    scratch: Path,
) -> Manifest:
    """Write the tokenizer, the shards and lastly the manifest. An interrupted conversion resumes from its journal."""
    info = TokenizerInfo(settings["tokenizer"], fingerprint(tokenizer), vocab_size(tokenizer), tokenizer.eos_token_id)
    out, saved = destination.store.patient(), scratch / "tokenizer"
    tokenizer.save_pretrained(saved)  # before anything is removed, as it may copy from an earlier OUT/tokenizer

    if survey.kind != "labelled" and (journal := destination.resumable(settings, info.fingerprint)):
        log.info(f"Resuming an unfinished conversion. Shards already written: {len(journal.files()):,}")
    else:
        engine = choose_engine(tokenizer, survey.bytes) if survey.kind == "text" else REFERENCE
        journal = Journal(settings, info.fingerprint, engine)
    while True:
        destination.begin(journal, saved)
        try:
            splits = _run_stages(survey, tokenizer, info, encode_all, out, journal)
            break
        except Disagreement as cause:
            log.warning(f"Starting again without {journal.engine}: {cause}.")
            journal = Journal(settings, info.fingerprint, choose_engine(tokenizer, survey.bytes, journal.engine))

    if survey.kind in _TOO_LONG and (long := sum(split.longer_than_a_row for split in splits.values())):
        log.warning(f"{_TOO_LONG[survey.kind]}: {long:,}")
    manifest = Manifest(
        seq_len=settings["seq_len"],
        dtype=token_dtype(info.vocab_size),
        tokenizer=info,
        splits=splits,
        settings=settings | json.loads(json.dumps(asdict(survey.corpus.options))),  # as they will be read back
        skipped_files=survey.corpus.skipped_files,
        empty_documents=survey.left_out["empty"],
        short_documents=survey.left_out["short"],
        duplicate_documents=survey.left_out["duplicate"],
        bad_records=survey.left_out["bad"],
        budget_reached=survey.budget_reached,
        kind=survey.kind,
        engine=journal.engine,
        labels=survey.labels,
    )
    destination.finish(manifest)
    return manifest


def _tokenize(
    documents: Iterable[Document], encoder: Encoder, encode_all: EncodeAll, journal: Journal, corpus_bytes: int
) -> Generator[Encoded, None, None]:
    """Encode the batches that the journal's shards do not hold yet, and show the progress."""
    done = {split: tally.batches for split, tally in journal.tallies.items()}
    batches = (batch for batch in encoder.batches(documents) if batch.number >= done.get(batch.split, 0))
    left = max(0, corpus_bytes - sum(tally.bytes for tally in journal.tallies.values()))
    log.info(f"Tokenizing {left / 1e6:,.1f} MB with {journal.engine}")
    with byte_progress("Tokenizing", left) as advance:
        for encoded in encode_all(encoder, batches):
            advance(encoded.bytes)
            yield encoded


def _warn_of_left_out(survey: Survey) -> None:
    if empty := survey.left_out["empty"]:
        log.warning(f"Empty documents left out: {empty:,}")
    if count := survey.left_out["bad"]:
        listed = survey.bad_records
        rest = [f"and {count - len(listed):,} more"] if count > len(listed) else []
        log.warning("\n  ".join([f"Bad records left out: {count:,}", *listed, *rest]))
