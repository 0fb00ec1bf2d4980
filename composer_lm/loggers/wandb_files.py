"""Reading what W&B has logged offline. The library has no reader of its own files."""

import json
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER = 7  # bytes, and then comes a LevelDB log
_BLOCK = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, size, kind
_WHOLE, _LAST = 1, 4


def last_values(file: Path, names: Collection[str]) -> dict[str, Any]:
    """The newest value of each of these metrics in a .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for record in map(Record.FromString, _records(file)):
        for item in record.history.item:
            if (name := item.key or ".".join(item.nested_key)) in names:
                found[name] = item.value_json
    return {name: json.loads(text) for name, text in found.items()}


def _records(path: Path) -> Iterator[bytes]:
    """The file's records, up to the first that a kill has cut short."""
    with path.open("rb") as file:
        record, at = b"", _FILE_HEADER
        while block := file.read(_BLOCK):
            while at + _CHUNK_HEADER.size <= len(block):
                checksum, size, kind = _CHUNK_HEADER.unpack_from(block, at)
                at += _CHUNK_HEADER.size + size
                chunk = block[at - size : at]
                if zlib.crc32(bytes([kind]) + chunk) != checksum:
                    return
                record += chunk
                if kind in (_WHOLE, _LAST):
                    yield record
                    record = b""
            at = 0
