"""Reads and writes the MDS shard format, without the `streaming` package, which takes seconds to import torch.

A shard holds its number of samples, the offset of each, its columns as JSON, and then the samples. A sample holds the
sizes of its variable-size columns, and then all its columns in order of name. Counts, offsets and sizes are uint32.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np
import xxhash

Entry = dict[str, Any]  # what index.json says about one shard
Rows = dict[str, np.ndarray]  # by column
_FIXED_SIZE = re.compile(r"(?:ndarray:(?=.*:))?((?:u?int|float)\d+)(?::([\d,]+))?")


def row_layout(shard: Entry) -> np.dtype | None:
    """A sample as a numpy record type. None unless every column holds numbers of a fixed shape."""
    fields = []
    for name, encoding in zip(shard["column_names"], shard["column_encodings"], strict=True):
        if not (match := _FIXED_SIZE.fullmatch(encoding)):
            return None
        fields.append((name, match[1], tuple(map(int, match[2].split(","))) if match[2] else ()))
    return np.dtype(fields)


def rows_start(shard: Entry, layout: np.dtype) -> int:
    """The offset of the first sample, in a shard whose samples all have this layout."""
    return shard["raw_data"]["bytes"] - shard["samples"] * layout.itemsize


def read_samples(file: IO[bytes], shard: Entry) -> Iterator[dict[str, bytes]]:
    """Each sample's columns as raw bytes, so that nothing is unpickled. Raises `ValueError` for a damaged shard."""

    def read(size: int) -> bytes:
        if len(data := file.read(size)) != size:
            raise ValueError("the shard is cut short")
        return data

    count, *offsets = np.frombuffer(read(4 * shard["samples"] + 8), "<u4").tolist()
    if count != shard["samples"]:
        raise ValueError("the shard and its index differ in the number of samples")
    read(offsets[0] - 4 * count - 8)  # the columns, which the index has too
    variable = shard["column_sizes"].count(None)
    for first, last in pairwise(offsets):
        sample, columns = read(last - first), {}
        sizes, start = iter(np.frombuffer(sample, "<u4", variable).tolist()), 4 * variable
        for name, size in zip(shard["column_names"], shard["column_sizes"], strict=True):
            end = start + (next(sizes) if size is None else size)
            columns[name], start = sample[start:end], end
        yield columns


def encode_shard(rows: Rows, basename: str) -> tuple[bytes, Entry]:
    """The content and index entry of a shard, byte for byte as streaming's `MDSWriter` would write them."""
    names = sorted(rows)
    columns = [rows[name] for name in names]
    config = {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": ["xxh64"],
        "size_limit": None,
        "column_names": names,
        "column_encodings": [f"ndarray:{c.dtype}:{c.shape[1]}" if c.ndim > 1 else str(c.dtype) for c in columns],
        "column_sizes": [column[0].nbytes for column in columns],
    }
    samples = np.rec.fromarrays(columns, row_layout(config))
    count, header = len(samples), json.dumps(config, sort_keys=True).encode()
    offsets = 4 * count + 8 + len(header) + samples.itemsize * np.arange(count + 1)
    data = b"".join([np.append(count, offsets).astype("<u4").tobytes(), header, samples.data])
    file = {"basename": basename, "bytes": len(data), "hashes": {"xxh64": xxhash.xxh64_hexdigest(data)}}
    return data, config | {"samples": count, "raw_data": file, "zip_data": None}
