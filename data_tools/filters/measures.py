"""The size and hashes of a document, on which the filters and the validation split decide."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from data_tools.common.records import Chat, Conversation, Labelled, Pair, Preference, Record, TokenFile, texts

SEED = 17


class Measured(NamedTuple):
    split: str
    record: Record
    size: int  # in the units that it can be cut into: characters, ids, or 1 for a whole dialogue
    digest: bytes  # identifies the document, for deduplication
    bytes: int
    lot: float  # a hash of the text, spread evenly from 0 to 1, that chooses the split


def measure(split: str, record: Record) -> Measured:
    if isinstance(record, str):  # as below, in a third of the time
        data = record.encode()
        text_hash = xxhash.xxh64_intdigest(data, SEED)
        return Measured(split, record, len(record), xxhash.xxh3_128_digest(data), len(data), text_hash / 2**64)
    if isinstance(record, Preference):  # all the pairs of one prompt share a split
        chosen, rejected = (measure(split, side) for side in (record.chosen, record.rejected))
        both, prompt_hash = xxhash.xxh3_128_digest(chosen.digest + rejected.digest), measure(split, record.prompt).lot
        return Measured(split, record, 1, both, chosen.bytes + rejected.bytes, prompt_hash)
    digest, hasher = xxhash.xxh3_128(), xxhash.xxh64(seed=SEED)
    size = length = 0
    for units, data in _contents(record):
        digest.update(data)
        hasher.update(data)
        size += units
        length += len(data)
    if isinstance(record, Labelled):  # copies of a text share a split, whatever their labels
        digest.update(json.dumps([record.label, record.is_extra]).encode())
    return Measured(split, record, size, digest.digest(), length, hasher.intdigest() / 2**64)


def _contents(record: Record) -> Iterable[tuple[int, bytes]]:
    if isinstance(record, TokenFile):
        return ((len(ids), ids.astype("<u4").tobytes()) for ids in record.chunks())
    if isinstance(record, Pair | Chat):
        return [(1, json.dumps(record).encode())]
    if isinstance(record, Conversation):
        return [
            (1, json.dumps([record.messages, record.scored, record.variables], sort_keys=True, default=str).encode())
        ]
    if isinstance(record, Labelled) and record.second_text is not None:
        return [(len(record.text) + len(record.second_text), json.dumps(texts(record)).encode())]
    return ((len(text), text.encode()) for text in texts(record))
