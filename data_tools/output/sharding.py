"""Turns the documents that a survey has kept into a finished folder of shards."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_tools.common.progress import byte_progress
from data_tools.common.workers import Pool, Workers, ahead_of
from data_tools.filters.holdout import Holdout
from data_tools.filters.survey import Survey
from data_tools.output import reuse
from data_tools.output.assembly import Assembler
from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.labelled_rows import pack_labelled
from data_tools.output.manifest import Manifest, Split, describe_tokenizer, manifest_of
from data_tools.output.notes import report_lengths
from data_tools.output.packing import RowLayout
from data_tools.output.writing import finish_splits, write_shards
from data_tools.tokenizing.checks import first_id
from data_tools.tokenizing.dialogues import keeps_every_byte
from data_tools.tokenizing.encoding import Encoder, EncodingRules
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.jobs import Job, JobEncoder, jobs_of, key_of_jobs
from data_tools.tokenizing.tokenizer import FastTokenizer

log = logging.getLogger(__name__)


@dataclass
class Sharder:
    survey: Survey
    tokenizer: FastTokenizer
    settings: dict[str, Any]
    rules: EncodingRules
    destination: Destination
    workers: Workers

    def __post_init__(self) -> None:
        survey, tokenizer = self.survey, self.tokenizer
        self._info = describe_tokenizer(self.settings["tokenizer"], tokenizer, first_id(tokenizer, survey.found))
        self._out = self.destination.store.absolute().patient()
        self._jobs = jobs_of(survey.chunks, survey.holdout) if isinstance(survey.holdout, Holdout) else []

    def write(self, scratch: Path) -> Manifest:
        """Write the tokenizer, the shards and lastly the manifest. An interrupted run resumes from its journal."""
        saved = scratch / "tokenizer"
        self.tokenizer.save_pretrained(saved)  # before anything is removed, as it may copy from OUT/tokenizer
        journal = self._resumed_journal() or self._new_journal()
        while True:
            self.destination.begin(journal, saved)
            try:
                splits = self._write_shards(journal)
                break
            except Disagreement as cause:
                log.warning(f"Starting again without {journal.engine}: {cause}.")
                journal = self._new_journal(after=journal.engine)
        report_lengths(self.survey.kind, journal, splits)
        self.destination.finish(manifest := manifest_of(self.survey, self._info, splits, self.settings, journal.engine))
        return manifest

    def _resumed_journal(self) -> Journal | None:
        if not (journal := reuse.resumable(self.destination, self.settings, self._info, self.survey.kind)):
            return None
        log.info(f"Resuming an unfinished conversion. Shards already written: {len(journal.files()):,}")
        key = key_of_jobs(self._jobs)
        return journal if journal.jobs == key else replace(journal, tallies={}, jobs=key)

    def _new_journal(self, after: str | None = None) -> Journal:
        kind, engine = self.survey.kind, REFERENCE
        if kind == "text" or (kind != "labelled" and keeps_every_byte(self.tokenizer)):
            engine = choose_engine(self.tokenizer, self.survey.bytes, after, self.rules.keeps_special or kind != "text")
        return Journal(self.settings, str(self._info.full_fingerprint), engine, jobs=key_of_jobs(self._jobs))

    def _write_shards(self, journal: Journal) -> dict[str, Split]:
        survey, seq_len = self.survey, self.rules.seq_len
        if not isinstance(survey.holdout, Holdout):  # one labelled text a row, so a single step tokenizes and packs
            shards = pack_labelled(survey.documents(), survey.labels, self.tokenizer, seq_len)
            return write_shards(shards, self._out, journal, seq_len)
        encoder = Encoder(self.tokenizer, journal.engine, self.rules)
        with_flags = survey.kind != "text" or encoder.marks_starts
        layout = RowLayout.of(self.settings, seq_len, self._info, survey.kind, with_flags)
        done = {split: tally.batches for split, tally in journal.tallies.items()}
        jobs = [rest for job in self._jobs if (rest := job.without(done)).splits]
        left = max(0, survey.bytes - sum(tally.bytes for tally in journal.tallies.values()))
        log.info(f"Tokenizing {left / 1e6:,.1f} MB with {journal.engine}")
        job_encoder = JobEncoder(survey.work, survey.holdout, encoder)
        with self.workers.pool(job_encoder, len(jobs)) as pool:
            Assembler(pool, self._out, journal, layout).assemble(self._encoded(jobs, job_encoder, pool))
        return finish_splits(self._out, journal, seq_len)

    def _encoded(self, jobs: list[Job], encoder: JobEncoder, pool: Pool) -> Iterator[tuple[Job, Future]]:
        def begin(job: Job) -> tuple[Job, Future]:
            batches = None if self.workers.share_files else list(encoder.batches(job))
            return job, pool.hold(JobEncoder.encode, job, batches)

        with byte_progress("Tokenizing", sum(job.bytes for job in jobs)) as advance:
            for job, future in ahead_of(map(begin, jobs), 2 * pool.width):
                yield job, future
                advance(job.bytes)
