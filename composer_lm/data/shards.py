"""A StreamingDataset that is asked for its rows by number."""

import errno
import os
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from streaming import Stream, StreamingDataset
from streaming.base.format import reader_from_json

from composer_lm import compat
from composer_lm.data.cache import ShardCache
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.foundry.shards import read_unpacked
from composer_lm.data.index import Spans, stored_name
from composer_lm.data.mixture import Mixture
from composer_lm.data.shard_file import ShardFile, WrongShard
from composer_lm.data.source import Source
from composer_lm.recipe.durations import Clock
from data_tools.common.errors import InputError
from data_tools.common.mds import Entry
from data_tools.common.storage import Store

_OPEN_FILES = 48  # a default shuffle block of 1,024-token rows spans 32 shards


class _LazyReader:
    """Builds streaming's reader of a shard on demand. Those of all shards would take gigabytes at a billion rows."""

    __slots__ = ("number", "source")

    def __init__(self, source: Source, number: int) -> None:
        self.source, self.number = source, number

    @property
    def samples(self) -> int:
        return self.source.entries.rows[self.number]

    @property
    def entry(self) -> Entry:
        return self.source.entries[self.number]

    def build(self) -> Any:
        unpacked = self.entry | {"compression": None, "zip_data": None}  # as the cache holds it
        reader = reader_from_json(str(self.source.folder), "", unpacked)
        reader.validate(allow_unsafe_types=False)
        return reader

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Any:
        return self.build()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        return getattr(self.build(), name)


class _Stream(Stream):
    """A stream whose index has been read already, and whose files are not looked at before they are needed."""

    def __init__(self, source: Source, rows: int) -> None:
        super().__init__(local=str(source.folder), choose=rows)
        self.source = source

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[Any]:
        return [_LazyReader(self.source, number) for number in range(len(self.source.entries))]

    def get_index_size(self) -> int:
        return len(self.source.index)

    def set_up_local(self, shards: Any, cache_usage_per_shard: Any) -> None:
        if self.source.cache:
            self.source.cache.mkdir(parents=True, exist_ok=True)


class Shards(StreamingDataset):
    """StreamingDataset's index and readers, without its shared memory and its iterator.

    `order` holds StreamingDataset's own arguments, such as `shuffle` and `num_canonical_nodes`.
    """

    spanner: Spans

    def __init__(self, mixture: Mixture, cache_limit: int | None = None, **order: Any) -> None:
        self.mixture, sources = mixture, mixture.sources
        self.shuffling = Shuffling(**{key: order[key] for key in vars(Shuffling()) if order.get(key) is not None})
        self.caches = [source.cache for source in sources if source.cache]
        self.sizes = np.concatenate([source.entries.sizes for source in sources])  # of each shard, in bytes
        self.is_cached = np.repeat([bool(source.cache) for source in sources], [len(s.entries) for s in sources])
        self._files: dict[int, ShardFile] = {}
        self._open: deque[ShardFile] = deque()
        rows = np.diff([round(mixture.rows * share) for share in accumulate(mixture.shares)], prepend=0)
        with compat.streaming_without_shared_memory(), compat.streaming_with_spanner(Spans):
            super().__init__(streams=list(map(_Stream, sources, rows)), **order)
        self.cache_limit = cache_limit

    def epoch_order(self, epoch: int, pieces: int = 1) -> np.ndarray:
        """Every sequence of an epoch, as `row * pieces + piece`."""
        length = self.epoch_size * pieces
        return self.mixture.order(self.shuffling, pieces, Clock(length, 1, length)).batch(epoch + 1)

    def get_item(self, sample_id: int, retry: int = 7) -> dict[str, Any]:
        shard_id, index = self.spanner[sample_id]
        file, is_cached = self._file(shard_id), self.is_cached[shard_id]
        may_download_again = is_cached  # a damaged copy gets one more download
        for _ in range(retry + 1):
            try:
                if not file.is_open:
                    self._open_file(shard_id)
                row = file[index]
                if isinstance(row["tokens"], bytes):  # LLM Foundry's older shards
                    row["tokens"] = np.frombuffer(row["tokens"], self.shards[shard_id].source.manifest.dtype)
                return row
            except WrongShard as wrong:
                file.close()
                if is_cached:
                    file.path.unlink(missing_ok=True)
                if not may_download_again:
                    raise self._refusal(shard_id, str(wrong)) from None
                may_download_again = False
            except OSError as error:  # evicted by another process, or replaced on a network disk
                file.close()
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
            finally:
                if is_cached and self.cache_limit:  # an evicted shard would keep its disk space while it is open
                    file.close()
        raise InputError("Shards leave the cache before they can be read. Raise `cache_limit`.")

    def prefetch(self, rows: Iterable[int]) -> None:
        for shard_id in dict.fromkeys(self.spanner[row][0] for row in rows):
            self.prepare_shard(shard_id)

    def make_room_for(self, shard_ids: list[int]) -> list[int]:
        """Keep these shards in the cache, before any others. Returns those that have yet to be downloaded."""
        ids = {self._path(shard_id): shard_id for shard_id in shard_ids}
        return [ids[path] for path in self._cache.reserve({path: int(self.sizes[n]) for path, n in ids.items()})]

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        source, shard = self.shards[shard_id].source, self.shards[shard_id].entry
        name, origin = shard["raw_data"]["basename"], source.origin.patient()

        def fetch() -> None:
            version = source.versions.get(stored_name(shard))
            if not (shard["zip_data"] or version):
                return (origin / name).download(source.folder / name)
            data = read_unpacked(origin, shard)
            if version and version != (origin / stored_name(shard)).version():  # before any other process sees it
                raise self._refusal(shard_id, "has been replaced")
            return Store(str(source.folder / name)).write(data)

        try:
            if source.cache:
                self._cache.ensure(source.folder / name, shard["raw_data"]["bytes"], fetch, wait=blocking)
            else:
                (source.folder / name).stat()
        except FileNotFoundError:
            raise self._refusal(shard_id, "is missing") from None

    @cached_property
    def _cache(self) -> ShardCache:
        if self.cache_limit is None:
            return ShardCache(self.caches, None)
        cached = [source for source in self.mixture.sources if source.cache]
        files = {os.path.join(s.folder, shard["raw_data"]["basename"]) for s in cached for shard in s.entries}
        folders = list(map(Path, set(map(os.path.dirname, files))))
        return ShardCache(folders, self.cache_limit, lambda path: str(path) in files)

    def _path(self, shard_id: int) -> Path:
        return self.shards[shard_id].source.folder / self.shards[shard_id].entry["raw_data"]["basename"]

    def _file(self, shard_id: int) -> ShardFile:
        if shard_id not in self._files:
            source, shard = self.shards[shard_id].source, self.shards[shard_id].entry
            name, is_cached = shard["raw_data"]["basename"], source.cache is not None
            version = None if is_cached else source.versions.get(name)
            reader = self.shards[shard_id].build()
            self._files[shard_id] = ShardFile(source.folder / name, shard, reader, is_cached, version)
        return self._files[shard_id]

    def _open_file(self, shard_id: int) -> None:
        file = self._files[shard_id]
        if file not in self._open:
            self.prepare_shard(shard_id)  # which also marks it as used in the cache
            self._open.append(file)
            if len(self._open) > _OPEN_FILES:
                self._open.popleft().close()
        try:
            file.open()
        except FileNotFoundError:
            self.prepare_shard(shard_id)
            file.open()

    def _refusal(self, shard_id: int, problem: str) -> InputError:
        source, shard = self.shards[shard_id].source, self.shards[shard_id].entry
        return InputError(
            f"The shard {source.origin / stored_name(shard)} {problem}. Was the dataset converted again under this "
            "run? Then put the earlier one back and run the same command to resume, or start a new run. "
            "If not, restore the shard, or convert the corpus again."
        )
