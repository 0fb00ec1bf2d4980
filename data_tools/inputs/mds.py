"""Reads MDS shards that hold text. Only `str` and `json` columns are decoded, so nothing is unpickled."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.mds import read_samples
from data_tools.common.storage import Store
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import BadRecord, Row
from data_tools.inputs.source import Source

_DECODERS: dict[str, Any] = {"str": bytes.decode, "json": json.loads}


def listed_shards(folder: str) -> list[dict[str, Any]]:
    index = Store(folder) / "index.json"
    try:
        return _parse_index(index.read())
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{index} is missing or damaged, and MDS shards need it. Copy the whole folder.") from None


@lru_cache(maxsize=1)
def _parse_index(content: bytes) -> list[dict[str, Any]]:
    return [
        shard | {"names": [shard[form]["basename"] for form in ("raw_data", "zip_data") if shard[form]]}
        for shard in json.loads(content)["shards"]
    ]


def mds_rows(source: Source, options: ReadOptions) -> Iterator[Row | BadRecord]:
    folder, _, name = source.store.url.rpartition("/")
    shard = next((shard for shard in listed_shards(folder) if name in shard["names"]), None)
    if shard is None:
        raise InputError(f"{source.name} is not listed in the index.json beside it. Leave it out.")
    if _DECODERS.keys().isdisjoint(shard["column_encodings"]):
        raise InputError(
            f"{source.name} has no text column, only {', '.join(shard['column_names'])}. "
            "Shards of tokens need no converting: name them in the recipe."
        )
    try:
        with source.open() as file:
            for number, columns in enumerate(read_samples(file, shard), start=1):
                yield _row(f"row {number}", columns, shard["column_encodings"])
    except ValueError:
        raise InputError(
            f"{source.name} is damaged, or its compression is not zstd, gz or bz2. Copy or write it again."
        ) from None


def _row(place: str, columns: dict[str, bytes], encodings: list[str]) -> Row | BadRecord:
    values = {}
    for (name, data), encoding in zip(columns.items(), encodings, strict=True):
        if encoding in _DECODERS:
            try:
                values[name] = _DECODERS[encoding](data)
            except (ValueError, RecursionError):
                return BadRecord(place, f"'{name}' is not valid as {encoding}")
    return place, values
