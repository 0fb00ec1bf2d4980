"""Reads back one split, from disk or object storage, and checks its shards against their index."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from data_tools.common.errors import InputError
from data_tools.common.mds import Entry, row_layout, rows_start
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest

INDEX = "index.json"
SHARD_BYTES = 16 * 2**20
HOW_TO_FIX = "Copy it again, or convert the corpus again with --overwrite."


@dataclass(frozen=True)
class Shard:
    file: Store
    rows: int
    size: int
    xxh64: str
    entry: Entry = field(default_factory=dict, compare=False)

    def read(self) -> bytes:
        """The content, checked against the index."""
        try:
            data = self.file.read()
        except FileNotFoundError:
            raise InputError(f"{self.file} is missing. {HOW_TO_FIX}") from None
        if len(data) != self.size:
            raise InputError(f"{self.file} is damaged: it has {len(data):,} bytes, not {self.size:,}. {HOW_TO_FIX}")
        if xxhash.xxh64_hexdigest(data) != self.xxh64:
            raise InputError(f"{self.file} is damaged: its hash is not the one in {INDEX}. {HOW_TO_FIX}")
        return data


def list_shards(location: Store, split: str, manifest: Manifest) -> list[Shard]:
    folder = location / split
    index = folder / INDEX
    try:
        entries = [(entry["raw_data"], entry) for entry in json.loads(index.read())["shards"]]
        shards = [
            Shard(folder / raw["basename"], entry["samples"], raw["bytes"], raw["hashes"]["xxh64"], entry)
            for raw, entry in entries
        ]
    except FileNotFoundError:
        raise InputError(f"{index} is missing. {HOW_TO_FIX}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{index} is damaged ({error!r}). {HOW_TO_FIX}") from None
    listed, expected = sum(shard.rows for shard in shards), manifest.splits[split].rows
    if listed != expected:
        raise InputError(f"{index} lists {listed:,} rows, and the manifest {expected:,}. {HOW_TO_FIX}")
    return shards


def read_rows(location: Store, split: str, manifest: Manifest) -> Iterator[np.ndarray]:
    """The rows of each shard in turn, as a numpy record array."""
    for shard in list_shards(location, split, manifest):
        layout = row_layout(shard.entry)
        assert layout, "the converter writes only columns of a fixed size"
        yield np.frombuffer(shard.read(), layout, offset=rows_start(shard.entry, layout))


def read_tokens(location: Store, split: str, manifest: Manifest) -> Iterator[dict[str, np.ndarray]]:
    """The `tokens` of each shard in turn, and any `flags`, without padding."""
    for rows in read_rows(location, split, manifest):
        is_real = np.arange(manifest.seq_len) < rows["length"][:, None]
        yield {name: rows[name][is_real] for name in ("tokens", "flags") if name in (rows.dtype.names or ())}
