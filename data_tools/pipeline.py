"""A conversion from end to end.

1. Screen: workers read the parts of the corpus, judge each document by itself, and save both in the work folder.
2. Decide: one task finds the copies, the end of a budget and the validation split, from the documents' hashes.
3. Tokenize, pack and write: workers turn what is kept into ids, and those into shards. The manifest comes last.

This process hands out the tasks and counts. No shard is touched until all the input is read and the tokenizer is ready.
"""

import inspect
import logging
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_tools.common.cluster import Cluster, cluster_at
from data_tools.common.cores import usable_cores
from data_tools.common.options import ConvertOptions
from data_tools.common.progress import byte_progress
from data_tools.common.storage import Store
from data_tools.common.work import Work
from data_tools.common.workers import Pool, Workers, ahead_of
from data_tools.filters.holdout import Holdout
from data_tools.filters.rejects import check_rejects_file, write_rejects
from data_tools.filters.selection import Selection
from data_tools.filters.survey import Survey, Surveyor
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.fields import RowReading
from data_tools.inputs.options import ReadOptions
from data_tools.output import reuse
from data_tools.output.assembly import Assembler
from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.manifest import Manifest, Split, TokenizerInfo, describe_tokenizer, manifest_of
from data_tools.output.notes import report_lengths, report_survey, show_first_dialogue
from data_tools.output.packing import RowLayout
from data_tools.output.work_folder import work_folder
from data_tools.output.writing import finish_splits, write_shards
from data_tools.settings import check_combination, check_flags_apply, curation_of, encoding_rules, settings_of
from data_tools.tokenizing.checks import TextChecks, first_id
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.dialogues import keeps_every_byte
from data_tools.tokenizing.encoding import Encoder
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.jobs import Job, JobEncoder, jobs_of, key_of_jobs
from data_tools.tokenizing.preparation import Preparer, TokenizerMaker
from data_tools.tokenizing.tokenizer import FastTokenizer

log = logging.getLogger(__name__)


def convert(inputs: Sequence[str], out: str, **flags: Any) -> Manifest:
    """Convert a corpus to shards at `out`, a folder or a URL. The keywords are the converter's flags."""
    read_flags = {field.name: flags.pop(field.name) for field in fields(ReadOptions) if field.name in flags}
    options, read_options = ConvertOptions(inputs, out, **flags), ReadOptions(**read_flags)
    check_combination(options, read_options)
    customization, destination = Customization.of(options), Destination(str(out))
    if options.overwrite:
        destination.refuse_foreign_files()
    if options.rejects:
        check_rejects_file(Store(str(options.rejects)))

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="composer-lm-")))
        cluster = stack.enter_context(cluster_at(options.scheduler)) if options.scheduler else None
        finished = None if options.overwrite else destination.earlier_conversion()
        earlier = None if options.overwrite else finished or destination.journal
        corpus = _find(options, read_options, destination, scratch, reuse.has_first_formats(earlier))
        curation = curation_of(options, scratch)
        settings = settings_of(options, corpus, curation) | {"first_formats": reuse.has_first_formats(earlier)}
        if earlier:  # before the survey, which can take long
            reuse.require_same_settings(destination, earlier, settings)
        maker = TokenizerMaker(options.tokenizer or options.tokenizer_like or "", not options.tokenizer, customization)
        # The first release joined the halves of every pair, and only that gives its documents again.
        pair_format = "plain" if finished and finished.format_version == 1 else options.pair_format
        checks = TextChecks(maker.stand_in, options.keep_special_tokens, pair_format)
        finds_preferences = not finished or finished.kind == "preference"  # an earlier release read them as pairs
        corpus.reading = RowReading(checks.chat_pairs, finds_preferences=finds_preferences)
        if earlier:
            reuse.require_same_tokenizer(destination, earlier, maker.pretrained, customization)

        # Finished shards may lie where this machine can only read.
        work = stack.enter_context(work_folder(Store(str(scratch)) if finished and not cluster else destination.store))
        local = Workers(options.workers or usable_cores())
        readers = cluster if cluster and _shares_files(cluster, corpus, work) else local
        selection = Selection(options.dedup, options.min_length, options.max_documents)
        holding_out = settings["val_fraction"], options.val_count
        surveyor = Surveyor(
            corpus, selection, *holding_out, maker.choice.kind == "chars", curation, checks, readers, work
        )
        preparer = Preparer(maker, surveyor, readers, options.max_tokens, encoding_rules(settings))
        survey = preparer.run_survey()
        check_flags_apply(options, survey)
        settings |= {"val_method": survey.holdout.method, "input_digest": survey.digest}
        report_survey(survey, checks)
        if earlier:
            reuse.require_same_settings(destination, earlier, settings)
        if options.rejects:
            write_rejects(Store(str(options.rejects)), survey, readers, scratch)
        if finished:
            if destination.journal or cluster:  # a run may have been killed just after it wrote the manifest
                destination.drop_journal()
            log.info(f"{out} is up to date: the input and the settings are unchanged.")
            reuse.warn_if_outdated(destination, finished, checks.tokenizer, options.bos)
            return finished

        tokenizer = preparer.make_tokenizer(survey)
        if survey.kind in ("dialogue", "preference"):
            readers.call(show_first_dialogue, survey.kept, tokenizer, encoding_rules(settings))
        return _write(survey, tokenizer, settings, destination, cluster or local, scratch)


# So that `help(convert)` and notebooks list the flags.
convert.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(ConvertOptions).parameters.values(), inspect.signature(convert).parameters["flags"]]
)


def _find(
    options: ConvertOptions, reading: ReadOptions, destination: Destination, scratch: Path, as_first: bool
) -> Corpus:
    rejects = Path(options.rejects or "").expanduser()

    def is_output(path: Path) -> bool:
        return destination.owns(path) or (path.name == rejects.name and path.resolve() == rejects.resolve())

    by_split = {"train": options.inputs, "val": options.val or [], "test": options.test or []}
    return Corpus.find(by_split, reading, is_output, scratch, as_first)


def _shares_files(cluster: Cluster, corpus: Corpus, work: Work) -> bool:
    """Ask about one input of each folder or bucket at the top, and about a new file in the work folder."""
    work.save(probe := f"{uuid.uuid4().hex}.probe", "")
    files = [source.store for sources in corpus.sources.values() for source in sources if source.format != "hf"]
    cluster.check_files([work.store / probe, *{tuple(file.url.split("/")[:3]): file for file in files}.values()])
    return cluster.share_files


def _write(
    survey: Survey,
    tokenizer: FastTokenizer,
    settings: dict[str, Any],
    destination: Destination,
    workers: Workers,
    scratch: Path,
) -> Manifest:
    """Write the tokenizer, the shards and lastly the manifest. An interrupted conversion resumes from its journal."""
    info = describe_tokenizer(settings["tokenizer"], tokenizer, first_id(tokenizer, survey.found))
    out, saved, mark = destination.store.absolute().patient(), scratch / "tokenizer", str(info.full_fingerprint)
    tokenizer.save_pretrained(saved)  # before anything is removed, as it may copy from an earlier OUT/tokenizer

    is_text = survey.kind == "text"
    may_be_fast = is_text or (survey.kind != "labelled" and keeps_every_byte(tokenizer))
    engine = partial(
        choose_engine, tokenizer, survey.bytes, keeps_special=settings["keep_special_tokens"] or not is_text
    )
    jobs = jobs_of(survey.chunks, survey.holdout) if isinstance(survey.holdout, Holdout) else []
    key = key_of_jobs(jobs)
    if journal := reuse.resumable(destination, settings, info, survey.kind):
        log.info(f"Resuming an unfinished conversion. Shards already written: {len(journal.files()):,}")
        journal = journal if journal.jobs == key else replace(journal, tallies={}, jobs=key)
    else:
        journal = Journal(settings, mark, engine() if may_be_fast else REFERENCE, jobs=key)
    while True:
        destination.begin(journal, saved)
        try:
            splits = _write_shards(survey, jobs, tokenizer, info, workers, out, journal)
            break
        except Disagreement as cause:
            log.warning(f"Starting again without {journal.engine}: {cause}.")
            journal = Journal(settings, mark, engine(journal.engine), jobs=key)

    report_lengths(survey.kind, journal, splits)
    destination.finish(manifest := manifest_of(survey, info, splits, settings, journal.engine))
    return manifest


def _write_shards(
    survey: Survey,
    jobs: list[Job],
    tokenizer: FastTokenizer,
    info: TokenizerInfo,
    workers: Workers,
    out: Store,
    journal: Journal,
) -> dict[str, Split]:
    seq_len = journal.settings["seq_len"]
    if not isinstance(survey.holdout, Holdout):  # one labelled text a row, so a single step tokenizes and packs
        return write_shards(pack_labelled(survey.documents(), survey.labels, tokenizer, seq_len), out, journal, seq_len)
    encoder = JobEncoder(
        survey.work, survey.holdout, Encoder(tokenizer, journal.engine, encoding_rules(journal.settings))
    )
    layout = RowLayout.of(
        journal.settings, seq_len, info, survey.kind, survey.kind != "text" or encoder.encoder.marks_starts
    )
    done = {split: tally.batches for split, tally in journal.tallies.items()}
    jobs = [
        replace(job, splits=tuple(split for split in job.splits if job.number >= done.get(split, 0))) for job in jobs
    ]
    jobs = [job for job in jobs if job.splits]
    left = max(0, survey.bytes - sum(tally.bytes for tally in journal.tallies.values()))
    log.info(f"Tokenizing {left / 1e6:,.1f} MB with {journal.engine}")
    with workers.pool(encoder, len(jobs)) as pool:
        Assembler(pool, out, journal, layout).assemble(_encoded(jobs, encoder, pool, workers.share_files))
    return finish_splits(out, journal, seq_len)


def _encoded(jobs: list[Job], encoder: JobEncoder, pool: Pool, share_files: bool) -> Iterator[tuple[Job, Future]]:
    def begin(job: Job) -> tuple[Job, Future]:
        return job, pool.hold(JobEncoder.encode, job, None if share_files else list(encoder.batches(job)))

    with byte_progress("Tokenizing", sum(job.bytes for job in jobs)) as advance:
        for job, future in ahead_of(map(begin, jobs), 2 * pool.width):
            yield job, future
            advance(job.bytes)
