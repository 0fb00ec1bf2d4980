"""Whether an earlier conversion, finished or not and of any format version, matches the requested one."""

import logging
from dataclasses import replace
from typing import Any

from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.manifest import Manifest, TokenizerInfo
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.tokenizer import FastTokenizer, fingerprint, rules_fingerprint, stored_tokenizer

log = logging.getLogger(__name__)

# Settings that older shards lack, and the values that match such shards. The last is what their release did.
_ADDED: dict[str, tuple[Any, ...]] = {
    "bos": ("auto", "never"),
    "keep_special_tokens": (False,),
    "pair_format": ("auto", "plain"),
    "too_long": ("drop", "split"),
    "special_tokens": ([],),
    "no_packing": (False,),
    "filter": ([],),
    "near_dedup": (False,),
    "first_formats": (True,),
    "decontaminate": ([],),
}


def require_same_settings(destination: Destination, earlier: Manifest | Journal, settings: dict[str, Any]) -> None:
    destination.require_same(_completed(earlier.settings, settings), settings)


def require_same_tokenizer(
    destination: Destination, earlier: Manifest | Journal, pretrained: "FastTokenizer | None", custom: Customization
) -> None:
    """Compare with the stored tokenizer and not its fingerprint, which may change with the library's version."""
    if isinstance(earlier, Journal) and not earlier.shards:
        return  # there is nothing to keep, and its tokenizer may be half stored
    ours = [name.removeprefix("tokenizer/") for name in destination.own_files if name.startswith("tokenizer/")]
    stored = stored_tokenizer(destination.store / "tokenizer", ours)
    before = {"the chat template": stored.chat_template}
    now = {"the chat template": custom.template}
    if pretrained is not None:
        destination.require_same({"vocabulary": fingerprint(stored)}, {"vocabulary": fingerprint(pretrained)})
        before, now = (_traits(each) for each in (stored, pretrained))
    elif custom.template is None and earlier.settings["tokenizer"].startswith("like:"):
        return
    elif stored.chat_template and custom.template and stored.chat_template.endswith(custom.template):
        return  # --bos may have put a BOS before it
    if "bos" not in earlier.settings:
        now.pop("whether a BOS is added", None)
    for trait in (trait for trait in now if now[trait] != before[trait]):
        raise destination.refusal(f"a different conversion ({trait} has changed)")


def resumable(destination: Destination, settings: dict[str, Any], info: TokenizerInfo, kind: str) -> Journal | None:
    """The journal of this same conversion, if its shards can be continued."""
    journal = destination.journal
    if not journal or kind == "labelled" or _completed(journal.settings, settings) != settings:
        return None
    is_recent = "bos" in journal.settings
    is_encoded_alike = is_recent or (kind == "text" and info.bos_id is None)
    mark = str(info.full_fingerprint)
    if is_encoded_alike and destination.resumable(journal.settings, mark if is_recent else info.fingerprint):
        return replace(journal, settings=settings, fingerprint=mark)
    return None


def first_release_settings(earlier: Manifest | Journal | None) -> dict[str, bool]:
    """A conversion begun by the first release keeps its rules: HTML is text, and archives in folders are skipped."""
    is_old = earlier is not None and ("first_formats" in earlier.settings or "filter" not in earlier.settings)
    return {"first_formats": True} if is_old else {}


def warn_if_outdated(destination: Destination, manifest: Manifest, tokenizer: FastTokenizer, bos: str) -> None:
    """Warn of what the first release did differently. Its shards are not replaced, as a run may be reading them."""
    if manifest.format_version > 1:
        return
    again = f"To correct that, convert again with --overwrite. A run on {destination.store} could then not resume."
    if manifest.kind == "dialogue":
        log.warning(
            "An earlier release made these shards. It gave pairs no BOS and no chat template, split long dialogues, "
            f"and under some templates scored the user's turns: `composer-lm cat --mask` shows them. {again}"
        )
    elif manifest.kind == "text" and bos == "auto" and bos_id(tokenizer) is not None:
        log.warning(f"An earlier release made these shards, without the BOS that this tokenizer adds. {again}")


def _completed(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    added = {name: values for name, values in _ADDED.items() if name in now}
    return {name: now[name] if now[name] in values else values[-1] for name, values in added.items()} | earlier


def _traits(tokenizer: FastTokenizer) -> dict[str, Any]:
    return {
        "the chat template": tokenizer.chat_template,
        "the tokenizer's normaliser, its splitting of words or its merge list": rules_fingerprint(tokenizer),
        "the EOS": tokenizer.eos_token,
        "whether a BOS is added": bos_id(tokenizer),
    }
