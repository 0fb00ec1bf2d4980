"""The tokenize and pack stages for labelled texts, which get one row each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_tools.common.records import Document, Labelled, texts
from data_tools.output import shards
from data_tools.output.journal import Tally
from data_tools.output.packing import PackedShard
from data_tools.tokenizing.tokenizer import token_dtype, vocab_size

_MAX_TEXTS_PER_SHARD = 50_000


def encode_texts(tokenizer: Any, texts: Sequence[str], seq_len: int) -> tuple[list[list[int]], list[int]]:
    """Each text's ids, with special tokens and truncated to `seq_len`, and each text's length before truncation."""
    whole = tokenizer(list(texts), verbose=False)["input_ids"]
    cut = [
        ids if len(ids) <= seq_len else tokenizer(text, truncation=True, max_length=seq_len)["input_ids"]
        for text, ids in zip(texts, whole, strict=True)
    ]
    return [ids or [tokenizer.eos_token_id] for ids in cut], [len(ids) or 1 for ids in whole]


def encode_pairs(
    tokenizer: Any, pairs: Sequence[Sequence[str]], seq_len: int
) -> tuple[list[list[int]], list[int], list[int]]:
    """As `encode_texts`, for pairs: the longer text is truncated first. Also returns each first segment's length."""
    firsts, seconds = map(list, zip(*pairs, strict=True))
    whole = tokenizer(firsts, seconds, verbose=False)["input_ids"]
    cut = tokenizer(firsts, seconds, truncation=True, max_length=seq_len, return_token_type_ids=True)
    first_lengths = [[*types, 1].index(1) or not types for types in cut["token_type_ids"]]
    ids = [ids or [tokenizer.eos_token_id] for ids in cut["input_ids"]]
    return ids, [len(ids) or 1 for ids in whole], list(map(int, first_lengths))


def pack_labelled(
    documents: Iterable[Document], labels: list[str], tokenizer: Any, seq_len: int
) -> Iterator[PackedShard]:
    numbers, dtype = {label: number for number, label in enumerate(labels)}, token_dtype(vocab_size(tokenizer))
    capacity = min(_MAX_TEXTS_PER_SHARD, max(1, shards.SHARD_BYTES // (seq_len * np.dtype(dtype).itemsize + 12)))
    waiting: dict[str, list[Labelled]] = defaultdict(list)
    tallies: dict[str, Tally] = defaultdict(Tally)

    def shard(split: str) -> PackedShard:
        records = waiting.pop(split)
        given, segments = [list(texts(record)) for record in records], {}
        if records[0].second_text is None:
            encoded, sizes = encode_texts(tokenizer, [text for (text,) in given], seq_len)
        else:
            encoded, sizes, first_lengths = encode_pairs(tokenizer, given, seq_len)
            segments = {"first_length": np.array(first_lengths, np.int32)}
        tokens = np.full((len(records), seq_len), tokenizer.eos_token_id, dtype)
        for row, ids in zip(tokens, encoded, strict=True):
            row[: len(ids)] = ids
        length = np.array(list(map(len, encoded)), np.int32)
        label = np.array([numbers[record.label] for record in records], np.int32)
        text_bytes = sum(len(text.encode()) for row in given for text in row)
        tally = tallies[split].plus(np.cumsum(sizes), sum(sizes), 0, text_bytes, seq_len)
        counts = np.bincount(label, minlength=len(labels)) + (tally.label_counts or 0)
        tallies[split] = replace(tally, label_counts=counts.tolist())
        return PackedShard(split, {"tokens": tokens, "length": length, "label": label} | segments, tallies[split])

    for split, record in documents:
        assert isinstance(record, Labelled)
        waiting[split].append(record)
        if len(waiting[split]) == capacity:
            yield shard(split)
    yield from map(shard, list(waiting))
