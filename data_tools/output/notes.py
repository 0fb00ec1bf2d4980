"""What a conversion reports as it goes: all that it left out or changed, and what it will teach."""

import logging
from collections import Counter

from data_tools.common.errors import InputError
from data_tools.common.records import Answered
from data_tools.filters.survey import Survey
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
_FIRST_PREFERENCE = "preference pair, with its chosen and then its rejected answer"


def report_survey(survey: Survey, checks: TextChecks) -> None:
    if unread := survey.corpus.reading.use.unread:
        more = f" and {len(unread) - 20:,} more" if len(unread) > 20 else ""
        say = log.warning if survey.kind in ("dialogue", "preference") else log.info
        say(f"Fields that were not read: {', '.join(repr(name[:40]) for name in unread[:20])}{more}")
    for warning in survey.corpus.reading.use.warnings:
        log.warning(warning)
    if empty := survey.left_out["empty"]:
        log.warning(f"Empty documents left out: {empty:,}")
    if unwanted := survey.left_out["unwanted"]:
        log.warning(f"Dialogues left out, as their answers are marked `label: false` or `weight: 0`: {unwanted:,}")
    if ties := survey.left_out["tie"]:
        log.warning(f"Pairs left out, as their chosen and rejected answers are equal: {ties:,}")
    if count := survey.left_out["bad"]:
        listed = survey.bad_records
        rest = [f"and {count - len(listed):,} more"] if count > len(listed) else []
        log.warning("\n  ".join([f"Bad records left out: {count:,}", *listed, *rest]))
    _report_spelled(checks.spelled, checks.keeps_special)
    report_dialogues(checks)
    if survey.kind != "labelled":
        _report_beginnings(checks)
    elif survey.has_text_pairs and not checks.tokenizer.num_special_tokens_to_add(pair=True):
        log.warning("This tokenizer puts no token between the two texts of a pair. End each first text with a mark.")


def _report_spelled(spelled: Counter[str], are_kept: bool) -> None:
    found = ", ".join(f"{token} ({count:,})" for token, count in spelled.most_common(5)) + ", ..." * (len(spelled) > 5)
    if spelled and are_kept:
        log.info(f"Special tokens that the text spells out, and that stay special: {found}")
    elif spelled:
        log.warning(
            f"The text spells out special tokens, which are tokenized as ordinary text: {found}. "
            "If they are meant as those tokens, add --keep-special-tokens."
        )


def report_dialogues(checks: TextChecks) -> None:
    for omission, count in checks.omissions.items():
        where = checks.first_places[omission]
        log.warning(f"The chat template leaves out {omission}. Chats affected: {count:,}; the first is {where}.")
    if checks.unended_chats:
        log.warning(
            "No token of the chat template ends the last answer, so an EOS is added, and the model learns to stop. "
            f"Chats affected: {checks.unended_chats:,}."
        )
    if checks.joined_pairs and checks.pair_format == "auto":
        fix = "--pair-format chat" if checks.tokenizer.chat_template else "--chat-template chatml --pair-format chat"
        log.warning(
            f"Pairs whose response follows the prompt with nothing between them: {checks.joined_pairs:,}. "
            f"To make them chats, add {fix}. If that is meant, --pair-format plain says so."
        )


def _report_beginnings(checks: TextChecks) -> None:
    tokenizer = checks.tokenizer
    added = tokenizer.convert_ids_to_tokens(added_before_text(tokenizer))
    if bos_id(tokenizer) is None:
        if added and added != [tokenizer.cls_token] and not checks.chats:
            log.warning(
                f"The tokenizer begins a text with {''.join(added)}, which is not its BOS, so documents do not. "
                "To train with it, begin each text with it, and add --keep-special-tokens."
            )
    elif checks.chats_with_bos < checks.chats:
        log.info(f"The chat template writes no {added[0]}, so chats begin without one. --bos always adds it.")
    elif checks.has_token_files:
        log.info(f"The ids of token files are taken as they are: no {added[0]} is added to them.")


def show_first_dialogue(survey: Survey, tokenizer: FastTokenizer, rules: EncodingRules) -> None:
    """Show the first one that will be trained on. If there is none, refuse before anything is written."""
    encoder, lengths = DialogueEncoder(tokenizer, rules.keeps_special), set()
    for split, record in survey.documents():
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
    """On one line, with escapes for whatever a terminal would act on."""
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
