"""What a conversion reports as it goes: all that it left out or changed, and what it will teach."""

import logging
from collections import Counter

from data_tools.common.errors import InputError
from data_tools.common.records import Answered
from data_tools.filters.findings import Findings
from data_tools.filters.quality import FILTERS
from data_tools.filters.survey import Kept, Survey
from data_tools.inputs.corpus import Corpus
from data_tools.output.inspection import stretches
from data_tools.output.journal import Journal
from data_tools.output.manifest import Split
from data_tools.tokenizing.checks import TextChecks
from data_tools.tokenizing.dialogues import DialogueEncoder, fit_to_rows
from data_tools.tokenizing.encoding import EncodingRules
from data_tools.tokenizing.special_tokens import added_before_text, bos_id
from data_tools.tokenizing.tokenizer import FastTokenizer

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 400  # of each stretch of the first dialogue
_SHOWN_STRETCHES = 12
_ENGLISH_ONLY = "Its rules suit English prose, and not code or other languages: change its thresholds, or remove it. "
_FIRST_PREFERENCE = "preference pair, with its chosen and then its rejected answer"


def report_reading(
    corpus: Corpus, bad: int, listed: list[str], of_dialogues: bool = False, is_whole: bool = True
) -> None:
    """Report what was not read. `bad` counts the skipped records, of which the first are `listed`."""
    corpus.report_choices(is_whole)
    if unread := corpus.reading.use.unread:
        more = f" and {len(unread) - 20:,} more" if len(unread) > 20 else ""
        say = log.warning if of_dialogues else log.info
        say(f"Fields that were not read: {', '.join(repr(name[:40]) for name in unread[:20])}{more}")
    for warning in corpus.reading.use.warnings:
        log.warning(warning)
    if bad:
        rest = [f"and {bad - len(listed):,} more"] if bad > len(listed) else []
        log.warning("\n  ".join([f"Bad records left out: {bad:,}", *listed, *rest]))


def report_survey(survey: Survey, checks: TextChecks) -> None:
    is_whole = not survey.budget_reached
    report_reading(survey.corpus, survey.left_out["bad"], survey.bad_records, survey.has_dialogues, is_whole)
    if empty := survey.left_out["empty"]:
        log.warning(f"Empty documents left out: {empty:,}")
    if unwanted := survey.left_out["unwanted"]:
        log.warning(f"Dialogues left out, as their answers are marked `label: false` or `weight: 0`: {unwanted:,}")
    if ties := survey.left_out["tie"]:
        log.warning(f"Pairs left out, as their chosen and rejected answers are equal: {ties:,}")
    _report_curation(survey)
    _report_spelled(survey.found.spelled, checks.keeps_special)
    report_dialogues(survey.found, checks)
    if survey.kind != "labelled":
        _report_beginnings(survey.found, checks.tokenizer)
    elif survey.has_text_pairs and not checks.tokenizer.num_special_tokens_to_add(pair=True):
        log.warning("This tokenizer puts no token between the two texts of a pair. End each first text with a mark.")


def _report_curation(survey: Survey) -> None:
    for stage in survey.stages:
        if 2 * stage.lost > stage.documents:
            hint = _ENGLISH_ONLY if stage.name in FILTERS else ""
            log.warning(
                f"{stage.name} has removed most of the corpus: it {stage.summary()}. {hint}--rejects lists them."
            )
    if survey.overlap:
        log.warning(
            f"Training documents that are in --val or --test too: {survey.overlap:,}. Scores on those will be too "
            "good. To leave them out of training, give the same files to --decontaminate."
        )


def _report_spelled(spelled: Counter[str], are_kept: bool) -> None:
    found = ", ".join(f"{token} ({count:,})" for token, count in spelled.most_common(5)) + ", ..." * (len(spelled) > 5)
    if spelled and are_kept:
        log.info(f"Special tokens that the text spells out, and that stay special: {found}")
    elif spelled:
        log.warning(
            f"The text spells out special tokens, which are tokenized as ordinary text: {found}. "
            "If they are meant as those tokens, add --keep-special-tokens."
        )


def report_dialogues(found: Findings, checks: TextChecks) -> None:
    for omission, count in found.omissions.items():
        where = found.first_places[omission]
        log.warning(f"The chat template leaves out {omission}. Chats affected: {count:,}; the first is {where}.")
    if found.unended_chats:
        log.warning(
            "No token of the chat template ends the last answer, so an EOS is added, and the model learns to stop. "
            f"Chats affected: {found.unended_chats:,}."
        )
    if found.joined_pairs and checks.pair_format == "auto":
        fix = "--pair-format chat" if checks.tokenizer.chat_template else "--chat-template chatml --pair-format chat"
        log.warning(
            f"Pairs whose response follows the prompt with nothing between them: {found.joined_pairs:,}. "
            f"To make them chats, add {fix}. If that is meant, --pair-format plain says so."
        )


def _report_beginnings(found: Findings, tokenizer: FastTokenizer) -> None:
    added = tokenizer.convert_ids_to_tokens(added_before_text(tokenizer))
    if bos_id(tokenizer) is None:
        if added and added != [tokenizer.cls_token] and not found.chats:
            log.warning(
                f"The tokenizer begins a text with {''.join(added)}, which is not its BOS, so documents do not. "
                "To train with it, begin each text with it, and add --keep-special-tokens."
            )
    elif found.chats_with_bos < found.chats:
        log.info(f"The chat template writes no {added[0]}, so chats begin without one. --bos always adds it.")
    elif found.token_file:
        log.info(f"The ids of token files are taken as they are: no {added[0]} is added to them.")


def show_first_dialogue(kept: Kept, tokenizer: FastTokenizer, rules: EncodingRules) -> None:
    """Show the first training dialogue that fits a row. If there is none, refuse before anything is written."""
    encoder, lengths = DialogueEncoder(tokenizer, rules.keeps_special), set()
    for split, record in kept.documents():
        if split == "train" and isinstance(record, Answered):
            whole = encoder.encode_all(record)
            if dialogues := fit_to_rows(whole, rules.seq_len, rules.too_long):
                decoder = tokenizer.backend_tokenizer
                shown = [_marked(stretches(decoder, each.ids.tolist(), each.flags.tolist())) for each in dialogues]
                title = "dialogue, with what is learned" if len(shown) == 1 else _FIRST_PREFERENCE
                log.info("\n  ".join([f"The first {title} in [[ ]]:", *shown]))
                return
            lengths.add(max(len(dialogue.ids) for dialogue in whole))
    raise InputError(
        f"No training dialogue fits in a row of {rules.seq_len:,} tokens: they have from {min(lengths):,} to "
        f"{max(lengths):,}. Raise --seq-len, or choose another --too-long."
    )


def _marked(parts: list[tuple[str, bool]]) -> str:
    """A dialogue on one line, with its scored stretches in [[ ]] and its control characters escaped."""
    half, shown = _SHOWN_CHARACTERS // 2, []
    for text, is_scored in parts[:_SHOWN_STRETCHES]:
        short = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
        visible = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in short)
        shown.append(f"[[{visible}]]" if is_scored else visible)
    return "".join(shown) + " ..." * (len(parts) > _SHOWN_STRETCHES)


def report_lengths(kind: str, journal: Journal, splits: dict[str, Split]) -> None:
    tallies = journal.tallies.values()
    if dropped := sum(tally.dropped for tally in tallies):
        total = dropped + sum(split.documents for split in splits.values())
        log.warning(
            f"Dialogues left out, as they are longer than --seq-len: {dropped:,} of {total:,}. "
            "To keep more, raise it, or add --too-long truncate."
        )
    if truncated := sum(tally.truncated for tally in tallies):
        log.warning(f"Dialogues truncated to --seq-len, so that their last answer has no end: {truncated:,}")
    for split in journal.tallies.keys() - splits.keys():
        log.warning(f"No dialogue of the {split} split fits in a row, so there is no such split.")
    if kind != "text" and (long := sum(split.longer_than_a_row for split in splits.values())):
        continued = "Dialogues longer than --seq-len, which continue in the next row without their context"
        log.warning(f"{continued if kind == 'dialogue' else 'Texts truncated to --seq-len'}: {long:,}")
