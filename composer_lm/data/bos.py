"""Finds shards of an earlier release, or of another converter, that lack the BOS with which their model is served."""

import logging
from typing import Any

from composer_lm.data.source import Source
from data_tools.output.shards import read_rows
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import ChatTemplate

log = logging.getLogger(__name__)


def warn_of_a_missing_bos(source: Source, tokenizer: Any) -> None:
    manifest = source.manifest
    is_recorded = manifest.format_version > 1 and manifest.splits  # then it is as its user chose
    if is_recorded or manifest.kind == "labelled" or manifest.tokenizer.bos_id is not None:
        return
    if (bos := bos_id(tokenizer)) is None:
        return
    if manifest.splits:
        if next(read_rows(source.root, source.split, manifest))["tokens"][0, 0] == bos:
            return
        if manifest.kind == "dialogue" and tokenizer.chat_template and not ChatTemplate(tokenizer).writes_bos:
            return
    log.warning(
        f"The documents of {source.root} do not begin with the BOS, {tokenizer.bos_token}, that their tokenizer gives "
        "every text when the model is used. They are read as they are. For a new run, convert the corpus again."
    )
