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
from functools import partial
from pathlib import Path
from typing import Any

from data_tools.common.cores import usable_cores
from data_tools.common.errors import Failure
from data_tools.common.options import ConvertOptions
from data_tools.common.progress import byte_progress
from data_tools.common.records import Document
from data_tools.common.storage import Store
from data_tools.filters.selection import FilteredCorpus, Selection
from data_tools.filters.survey import Survey
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions
from data_tools.output import reuse
from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.manifest import (
    FORMAT_VERSION,
    PREFERENCE_VERSION,
    Manifest,
    Split,
    TokenizerInfo,
    describe_tokenizer,
)
from data_tools.output.notes import report_lengths, report_survey, show_first_dialogue
from data_tools.output.packing import pack
from data_tools.output.writing import write_shards
from data_tools.settings import check_combination, check_flags_apply, encoding_rules, settings_of
from data_tools.tokenizing.checks import TextChecks
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.encoding import Encoded, Encoder
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.executors import EncodeAll, executor
from data_tools.tokenizing.preparation import Preparer
from data_tools.tokenizing.tokenizer import FastTokenizer, token_dtype

log = logging.getLogger(__name__)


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
    encoder = Encoder(tokenizer, journal.engine, encoding_rules(journal.settings))
    batches = _tokenize(documents, encoder, encode_all, journal, survey.bytes)  # tokenize
    shards = pack(batches, journal, seq_len, info, survey.kind)  # pack
    with closing(batches):  # so that a failure stops the tokenizing workers at once
        return write_shards(shards, out, journal, seq_len)  # write


def convert(inputs: Sequence[str], out: str, **flags: Any) -> Manifest:
    """Convert a corpus to shards at `out`, a folder or a URL. The keywords are the converter's flags.

    Nothing at `out` is touched until all the input has been read once and the tokenizer is ready.
    """
    read_flags = {field.name: flags.pop(field.name) for field in fields(ReadOptions) if field.name in flags}
    options, read_options = ConvertOptions(inputs, out, **flags), ReadOptions(**read_flags)
    check_combination(options, read_options)
    customization = Customization.of(options)
    destination, workers = Destination(str(out)), options.workers or usable_cores()
    if options.overwrite:
        destination.refuse_foreign_files()

    with tempfile.TemporaryDirectory(prefix="composer-lm-") as scratch, executor(workers, options.scheduler) as encode:
        by_split = {"train": inputs, "val": options.val or [], "test": options.test or []}
        corpus = Corpus.find(by_split, read_options, destination.owns, Path(scratch))
        settings = settings_of(options, corpus)
        finished = None if options.overwrite else destination.earlier_conversion()
        earlier = None if options.overwrite else finished or destination.journal
        if earlier:  # before the survey, which can take long
            reuse.require_same_settings(destination, earlier, settings)
        # The first release joined the halves of every pair, and only that gives its documents again.
        pair_format = "plain" if finished and finished.format_version == 1 else options.pair_format
        preparer = Preparer(
            corpus,
            Selection(options.dedup, options.min_length, options.max_documents),
            options.max_tokens,
            settings["val_fraction"],
            options.tokenizer or options.tokenizer_like or "",
            options.tokenizer is None,
            workers,
            options.val_count,
            customization,
            encoding_rules(settings),
            pair_format,
            finds_preferences=not finished or finished.kind == "preference",  # an earlier release read them as pairs
        )
        if earlier:
            reuse.require_same_tokenizer(destination, earlier, preparer.pretrained, customization)
        survey = preparer.run_survey()
        check_flags_apply(options, survey, preparer.checks.has_pairs)
        settings |= {"val_method": survey.holdout.method, "input_digest": survey.digest}
        report_survey(survey, preparer.checks)
        if earlier:
            reuse.require_same_settings(destination, earlier, settings)
        if finished:
            if destination.journal:  # an earlier run was killed just after it wrote the manifest
                destination.drop_journal()
            log.info(f"{out} is up to date: the input and the settings are unchanged.")
            reuse.warn_if_outdated(destination, finished, preparer.checks.tokenizer, options.bos)
            return finished

        destination.store.check_writable()
        tokenizer = preparer.make_tokenizer(survey)
        if survey.kind in ("dialogue", "preference"):
            show_first_dialogue(survey, tokenizer, encoding_rules(settings))
        try:
            return _write(survey, preparer.checks, tokenizer, settings, destination, encode, Path(scratch))
        except OSError as error:
            raise Failure(
                f"Cannot write the shards for {out}: {error}. Fix that, and run the same command to resume."
            ) from None


# So that `help(convert)` and notebooks list the flags.
convert.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(ConvertOptions).parameters.values(), inspect.signature(convert).parameters["flags"]]
)


def _write(
    survey: Survey,
    checks: TextChecks,
    tokenizer: FastTokenizer,
    settings: dict[str, Any],
    destination: Destination,
    encode_all: EncodeAll,
    scratch: Path,
) -> Manifest:
    """Write the tokenizer, the shards and lastly the manifest. An interrupted conversion resumes from its journal."""
    info = describe_tokenizer(settings["tokenizer"], tokenizer, checks.first_id(tokenizer))
    out, saved, mark = destination.store.patient(), scratch / "tokenizer", str(info.full_fingerprint)
    tokenizer.save_pretrained(saved)  # before anything is removed, as it may copy from an earlier OUT/tokenizer

    engine = partial(choose_engine, tokenizer, survey.bytes, keeps_special=settings["keep_special_tokens"])
    if journal := reuse.resumable(destination, settings, info, survey.kind):
        log.info(f"Resuming an unfinished conversion. Shards already written: {len(journal.files()):,}")
    else:
        journal = Journal(settings, mark, engine() if survey.kind == "text" else REFERENCE)
    while True:
        destination.begin(journal, saved)
        try:
            splits = _run_stages(survey, tokenizer, info, encode_all, out, journal)
            break
        except Disagreement as cause:
            log.warning(f"Starting again without {journal.engine}: {cause}.")
            journal = Journal(settings, mark, engine(journal.engine))

    report_lengths(survey.kind, journal, splits)
    manifest = Manifest(
        seq_len=settings["seq_len"],
        dtype=token_dtype(info.vocab_size),
        tokenizer=info,
        splits=splits,
        settings=settings | json.loads(json.dumps(asdict(survey.corpus.options))),  # as they will be read back
        format_version=PREFERENCE_VERSION if survey.kind == "preference" else FORMAT_VERSION,
        skipped_files=survey.corpus.skipped_files,
        empty_documents=survey.left_out["empty"],
        short_documents=survey.left_out["short"],
        duplicate_documents=survey.left_out["duplicate"],
        bad_records=survey.left_out["bad"],
        budget_reached=survey.budget_reached,
        kind=survey.kind,
        engine=journal.engine,
        labels=survey.labels,
        text_pairs=survey.has_text_pairs,
        unwanted_dialogues=survey.left_out["unwanted"],
        spelled_special_tokens=dict(checks.spelled),
        equal_pairs=survey.left_out["tie"],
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
