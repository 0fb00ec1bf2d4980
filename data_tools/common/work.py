"""The folder in which a conversion keeps what it has read and decided, until its shards are complete."""

import io
import pickle
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import xxhash
from backports import zstd

from data_tools.common.errors import Failure
from data_tools.common.storage import Store

WORK_FOLDER = ".composer-lm-work"
_VERSION = 1  # of the files here. It is in their names, so those of another version are never read
_LIBRARY_TYPES = (Counter, str, Decimal, date, datetime, time, timedelta, timezone)
_HASH_BYTES = 8


def key_of(*content: object) -> str:
    """A name for a result, from all that decides it."""
    return xxhash.xxh3_128_hexdigest(ascii((_VERSION, *content)).encode())


@dataclass(frozen=True)
class Work:
    store: Store

    def save(self, name: str, value: object) -> None:
        _Pickler(file := io.BytesIO(), protocol=5).dump(value)
        file.write(xxhash.xxh3_64_digest(file.getvalue()))
        # On a disk, compressing takes longer than the writing that it saves.
        (self.store / name).write(zstd.compress(file.getvalue(), 1) if self.store.is_remote else file.getvalue())

    def load(self, name: str) -> Any:
        if (value := self.find(name)) is None:
            raise Failure(f"{self.store / name} is missing or damaged. Remove {self.store}, and run again.")
        return value

    def find(self, name: str) -> Any:
        """What was saved under this name, or None."""
        with suppress(FileNotFoundError, zstd.ZstdError, pickle.UnpicklingError):
            data = (self.store / name).read()
            data = zstd.decompress(data) if self.store.is_remote else data
            if xxhash.xxh3_64_digest(memoryview(data)[:-_HASH_BYTES]) == data[-_HASH_BYTES:]:
                return _Unpickler(io.BytesIO(data)).load()
        return None


def _is_plain_data(kind: Any) -> bool:
    if kind in _LIBRARY_TYPES:
        return True
    is_ours = isinstance(kind, type) and kind.__module__.startswith("data_tools.")
    return is_ours and (is_dataclass(kind) or issubclass(kind, tuple))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Keep plain data, such as the dates in a chat from a Parquet file. Anything else is saved as text."""
        if isinstance(value, datetime) and value.tzinfo and type(value.tzinfo) is not timezone:
            return value.replace(tzinfo=timezone(value.utcoffset() or timedelta())).__reduce__()
        return NotImplemented if isinstance(value, type) or _is_plain_data(type(value)) else (str, (str(value),))


class _Unpickler(pickle.Unpickler):
    """Builds only data, so that whoever can write to the store cannot run code here."""

    def find_class(self, module: str, name: str) -> Any:
        is_known = module.startswith("data_tools.") or module in (kind.__module__ for kind in _LIBRARY_TYPES)
        if is_known and "." not in name and _is_plain_data(kind := super().find_class(module, name)):
            return kind
        raise pickle.UnpicklingError(f"{module}.{name} is not data")
