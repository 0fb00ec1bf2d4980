"""The write stage: stores each shard, and records it in the journal so that a later run can resume from there."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from data_tools.common.mds import Entry, Rows, encode_shard
from data_tools.common.storage import Store
from data_tools.output.journal import Journal
from data_tools.output.manifest import SPLITS, Split
from data_tools.output.packing import PackedShard
from data_tools.output.shards import INDEX


def write_shards(shards: Iterable[PackedShard], out: Store, journal: Journal, seq_len: int) -> dict[str, Split]:
    """Write the shards and their indexes, and sum up each split. A thread stores a shard while the next is packed."""
    with ThreadPoolExecutor(1) as thread:
        storing = None
        for shard in shards:
            if storing:
                storing.result()
            storing = thread.submit(add_shard, shard, out, journal)
        if storing:
            storing.result()
    return finish_splits(out, journal, seq_len)


def add_shard(shard: PackedShard, out: Store, journal: Journal) -> None:
    split, rows, tally = shard
    journal.record(out, split, store_rows(rows, out / split, len(journal.shards.get(split, []))), tally)


def store_rows(rows: Rows, folder: Store, number: int) -> Entry:
    name = f"shard.{number:05}.mds"
    data, entry = encode_shard(rows, name)
    (folder / name).write(data)
    return entry


def finish_splits(out: Store, journal: Journal, seq_len: int) -> dict[str, Split]:
    """Write the indexes, and sum up each split."""
    return {
        split: replace(journal.tallies[split].summary(seq_len), rows=journal.rows(split))
        for split in write_indexes(out, journal)
    }


def write_indexes(out: Store, journal: Journal) -> list[str]:
    """Write the index.json of each split that has shards, and return those splits."""
    splits = [split for split in SPLITS if split in journal.shards]
    for split in splits:
        index = {"shards": journal.shards[split], "version": 2}
        (out / split / INDEX).write(json.dumps(index, sort_keys=True).encode())
    return splits
