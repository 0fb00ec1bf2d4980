"""The flags of a conversion taken together: which suit each other and the input, and which decide the output."""

from collections import Counter
from pathlib import Path
from typing import Any

from data_tools.benchmark_texts import load_benchmarks
from data_tools.common.errors import InputError
from data_tools.common.options import DEFAULT_VAL_FRACTION, ConvertOptions
from data_tools.filters import minhash
from data_tools.filters.curation import Curation
from data_tools.filters.quality import FILTERS
from data_tools.filters.specs import parse_filter
from data_tools.filters.survey import Survey
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions
from data_tools.tokenizing.encoding import EncodingRules


def check_combination(options: ConvertOptions, read_options: ReadOptions) -> None:
    if read_options.label_field and (options.max_tokens or options.scheduler):
        raise InputError("--max-tokens and --scheduler are for packed text, not for labelled rows. Leave them out.")
    if options.val_count and not read_options.label_field:
        raise InputError("--val-count is for labelled rows. Give --val-fraction instead, or --label-field.")
    if options.bos != "auto" and read_options.label_field:
        raise InputError("--bos is not for labelled rows, which get the tokenizer's own special tokens. Remove it.")
    if read_options.text_pair_field and not read_options.label_field:
        raise InputError("--text-pair-field is for labelled rows. Give --label-field too.")


def curation_of(options: ConvertOptions, scratch: Path) -> Curation:
    filters = tuple(parse_filter(str(spec)) for spec in options.filter or ())
    for name, count in Counter(each.name for each in filters).items():
        if count > 1:
            fix = "Give it once, with commas between its thresholds" if name in FILTERS else "Rename one of the files"
            raise InputError(f"--filter {name} is given twice. {fix}.")
    version = minhash.VERSION if options.near_dedup else None
    return Curation(
        filters, load_benchmarks(options.decontaminate, scratch) if options.decontaminate else None, version
    )


def settings_of(options: ConvertOptions, corpus: Corpus, curation: Curation) -> dict[str, Any]:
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
    as_given += ["bos", "keep_special_tokens", "pair_format", "no_packing", "near_dedup"]
    settings = {"tokenizer": tokenizer, "seq_len": options.seq_len, "val_fraction": fraction}
    settings |= {"too_long": options.too_long or "drop", "special_tokens": list(options.special_tokens or ())}
    settings["filter"] = [each.setting for each in curation.filters]
    settings["decontaminate"] = curation.benchmarks.names if curation.benchmarks else []
    return settings | {name: getattr(options, name) for name in as_given}


def encoding_rules(settings: dict[str, Any]) -> EncodingRules:
    return EncodingRules(settings["keep_special_tokens"], settings["too_long"], settings["seq_len"])


def check_flags_apply(options: ConvertOptions, survey: Survey) -> None:
    given = {"--too-long": options.too_long, "--pair-format": options.pair_format != "auto"}
    for flag, is_given in (given | {"--no-packing": options.no_packing}).items():
        if is_given and not survey.has_dialogues:
            raise InputError(f"{flag} is for pairs and chats, and the input holds none. Leave it out.")
    if survey.kind == "preference" and options.too_long == "split":
        raise InputError("A preference pair cannot be split over rows. Give --too-long drop or truncate.")
    if options.pair_format == "plain" and not survey.found.pairs:
        raise InputError("--pair-format plain is for pairs of texts, and the input holds only chats. Leave it out.")
    if survey.token_file and options.bos == "always":
        raise InputError(f"The ids of {survey.token_file} are taken as they are, so they get no BOS. Leave --bos out.")
