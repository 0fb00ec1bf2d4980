"""Reads the fine-tuning examples that LLM Foundry stores in MDS shards, as text or as token ids."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from composer_lm.data.foundry.shards import find_foreign, ids_in, raw_samples
from composer_lm.data.index import read_index
from data_tools.common.errors import InputError, Unusable
from data_tools.common.storage import Store
from data_tools.tokenizing.dialogues import SCORED, STARTS_DOCUMENT, Dialogue


def stored_rows(location: str, split: str | None, id_type: str) -> Iterator[dict[str, Any]]:
    """The rows of a split's MDS shards. `id_type` is the dtype of ids that are stored as bytes."""
    from streaming.base.format.mds.encodings import mds_decode

    folder, index = find_foreign(Store(location), split)
    if index is None:
        raise InputError(f"There are no MDS shards at {Store(location) / (split or '')}. Check `local` and `split`.")
    for shard in read_index(index):
        encodings = dict(zip(shard["column_names"], shard["column_encodings"], strict=True))
        try:
            for sample in raw_samples(folder, shard):
                row = {name: mds_decode(encodings[name], data) for name, data in sample.items()}
                if "input_ids" in row:  # the older form of one turn
                    row = {"turns": [{name: ids_in(row[name], id_type).tolist() for name in ("input_ids", "labels")}]}
                yield row
        except (ValueError, KeyError) as error:
            raise InputError(f"A shard in {folder} is damaged ({error}). Copy or write it again.") from None


def dialogue_of_turns(turns: Any, vocab_size: int, eos_id: int) -> Dialogue:
    """Each turn has the ids of a prompt and of its response. As in Foundry, the last response gets an EOS."""
    try:
        turns = json.loads(turns) if isinstance(turns, str) else turns
        halves = [np.asarray(turn[name], np.int64) for turn in turns for name in ("input_ids", "labels")]
        ids = np.concatenate(halves)
    except (ValueError, KeyError, TypeError, OverflowError):
        raise Unusable("its `turns` are not a list of `input_ids` and `labels`") from None
    if ids.min(initial=0) < 0 or ids.max(initial=0) >= vocab_size:
        fix = "Set `tokenizer` to the one that made them, and check token_encoding_type"
        raise Unusable(f"it holds ids outside the tokenizer's {vocab_size:,}", fix)
    flags = np.repeat(np.arange(len(halves)) % 2 * SCORED, list(map(len, halves)))
    if eos_id not in halves[-1][-1:]:
        ids, flags = np.append(ids, eos_id), np.append(flags, SCORED)
    flags[0] = STARTS_DOCUMENT
    return Dialogue(ids.astype(np.uint32), flags.astype(np.uint8), 0)
