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
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from data_tools.common.cluster import Cluster, cluster_at
from data_tools.common.cores import usable_cores
from data_tools.common.errors import Failure
from data_tools.common.options import ConvertOptions
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER, Work
from data_tools.common.workers import Workers
from data_tools.filters.rejects import check_rejects_file, write_rejects
from data_tools.filters.selection import Selection
from data_tools.filters.survey import Surveyor
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.fields import RowReading
from data_tools.inputs.options import ReadOptions, pop_read_flags
from data_tools.output import reuse
from data_tools.output.destination import Destination
from data_tools.output.manifest import Manifest
from data_tools.output.notes import report_survey, show_first_dialogue
from data_tools.output.sharding import Sharder
from data_tools.output.work_folder import work_folder
from data_tools.settings import check_combination, check_flags_apply, curation_of, encoding_rules, settings_of
from data_tools.tokenizing.checks import TextChecks
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.preparation import Preparer, TokenizerMaker

log = logging.getLogger(__name__)


def convert(inputs: Sequence[str], out: str, **flags: Any) -> Manifest:
    """Convert a corpus to shards at `out`, a folder or a URL. The keywords are the converter's flags."""
    read_flags = pop_read_flags(flags)
    options, read_options = ConvertOptions(inputs, out, **flags), ReadOptions(**read_flags)
    check_combination(options, read_options)
    customization, destination = Customization.of(options), Destination(str(out))
    if options.overwrite:
        destination.refuse_foreign_files()
    if options.rejects:
        check_rejects_file(options)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="composer-lm-")))
        cluster = stack.enter_context(cluster_at(options.scheduler)) if options.scheduler else None
        finished = None if options.overwrite else destination.earlier_conversion()
        earlier = None if options.overwrite else finished or destination.journal
        inherited = reuse.first_release_settings(earlier)
        corpus = _find_corpus(options, read_options, destination, scratch, as_first_release=bool(inherited))
        curation = curation_of(options, scratch)
        settings = settings_of(options, corpus, curation) | inherited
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
        selection = Selection(
            options.dedup, options.min_length, options.max_documents, has_token_budget=bool(options.max_tokens)
        )
        holding_out = settings["val_fraction"], options.val_count
        surveyor = Surveyor(
            corpus, selection, *holding_out, maker.choice.kind == "chars", curation, checks, readers, work
        )
        preparer = Preparer(maker, surveyor, readers, options.max_tokens, rules := encoding_rules(settings))
        survey = preparer.run_survey()
        check_flags_apply(options, survey)
        settings |= {"val_method": survey.holdout.method, "input_digest": survey.digest}
        report_survey(survey, checks)
        if earlier:
            reuse.require_same_settings(destination, earlier, settings)
        if options.rejects:
            write_rejects(str(options.rejects), survey, readers, scratch)
        if finished:
            if destination.journal or (destination.store / WORK_FOLDER).files():
                with suppress(OSError, Failure):  # what a killed run has left, if it can be removed
                    destination.drop_journal()
            log.info(f"{out} is up to date: the input and the settings are unchanged.")
            reuse.warn_if_outdated(destination, finished, checks.tokenizer, options.bos)
            return finished

        tokenizer = preparer.make_tokenizer(survey)
        if survey.has_dialogues:
            readers.call(show_first_dialogue, survey.kept, tokenizer, rules)
        return Sharder(survey, tokenizer, settings, rules, destination, cluster or local).write(scratch)


# So that `help(convert)` and notebooks list the flags.
convert.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(ConvertOptions).parameters.values(), inspect.signature(convert).parameters["flags"]]
)


def _find_corpus(
    options: ConvertOptions, reading: ReadOptions, destination: Destination, scratch: Path, as_first_release: bool
) -> Corpus:
    rejects = Path(options.rejects or "").expanduser()

    def is_output(path: Path) -> bool:
        return destination.owns(path) or (path.name == rejects.name and path.resolve() == rejects.resolve())

    by_split = {"train": options.inputs, "val": options.val or [], "test": options.test or []}
    return Corpus.find(by_split, reading, is_output, scratch, as_first_release)


def _shares_files(cluster: Cluster, corpus: Corpus, work: Work) -> bool:
    """Whether every worker can read the work folder, and one input from each top-level folder or bucket."""
    work.save(probe := f"{uuid.uuid4().hex}.probe", "")
    files = [source.store for sources in corpus.sources.values() for source in sources if source.format != "hf"]
    cluster.check_files([work.store / probe, *{tuple(file.url.split("/")[:3]): file for file in files}.values()])
    return cluster.share_files
