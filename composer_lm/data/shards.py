"""A StreamingDataset that is asked for its rows by number."""

import errno
import json
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from streaming import Stream, StreamingDataset

from composer_lm import compat
from composer_lm.data.cache import ShardCache
from composer_lm.data.foundry.shards import read_unpacked
from composer_lm.data.mixture import Mixture
from composer_lm.data.shard_file import ShardFile, WrongShard
from composer_lm.data.source import stored_name
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

_OPEN_FILES = 48  # a default shuffle block of 1,024-token rows spans 32 shards


class Shards(StreamingDataset):
    """StreamingDataset's index and readers, without its shared memory and its iterator.

    `order` holds the arguments of `DataOrder`, such as `shuffle` and `num_canonical_nodes`.
    """

    def __init__(self, mixture: Mixture, cache_limit: int | None = None, **order: Any) -> None:
        self.mixture, self.order = mixture, mixture.order(**order)
        self.caches = [source.cache for source in mixture.sources if source.cache]
        self._entries = [(source, shard) for source in mixture.sources for shard in source.shards]
        cached = {source.cache / shard["raw_data"]["basename"] for source, shard in self._entries if source.cache}
        self._cache = ShardCache(self.caches, cache_limit, cached)
        self._files: dict[int, ShardFile] = {}
        self._open: deque[ShardFile] = deque()
        streams = []
        for source, weight in zip(mixture.sources, mixture.weights, strict=True):
            if source.cache:  # it holds unpacked shards only
                shards = [shard | {"compression": None, "zip_data": None} for shard in source.shards]
                Store(str(source.cache / "index.json")).write(json.dumps({"version": 2, "shards": shards}).encode())
            streams.append(Stream(local=str(source.folder), **weight))
        with compat.streaming_without_shared_memory():
            super().__init__(streams=streams, epoch_size=mixture.epoch_size, **order)

    def epoch_order(self, epoch: int, pieces: int = 1) -> np.ndarray:
        return self.order.epoch(epoch, pieces)

    def get_item(self, sample_id: int, retry: int = 7) -> dict[str, Any]:
        shard_id, index = self.spanner[sample_id]
        file, is_cached = self._file(shard_id), self._entries[shard_id][0].cache is not None
        may_download_again = is_cached  # a damaged copy gets one more download
        for _ in range(retry + 1):
            try:
                if not file.is_open:
                    self._open_file(shard_id)
                return file[index]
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
                if is_cached and self._cache.limit:  # an evicted shard would keep its disk space while it is open
                    file.close()
        raise InputError("Shards leave the cache before they can be read. Raise `cache_limit`.")

    def prefetch(self, rows: Iterable[int]) -> None:
        for shard_id in dict.fromkeys(self.spanner[row][0] for row in rows):
            self.prepare_shard(shard_id)

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        source, shard = self._entries[shard_id]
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
                self._cache.ensure(source.folder / name, shard["raw_data"]["bytes"], fetch)
            else:
                (source.folder / name).stat()
        except FileNotFoundError:
            raise self._refusal(shard_id, "is missing") from None

    def _file(self, shard_id: int) -> ShardFile:
        if shard_id not in self._files:
            source, shard = self._entries[shard_id]
            name, is_cached = shard["raw_data"]["basename"], source.cache is not None
            version = None if is_cached else source.versions.get(name)
            self._files[shard_id] = ShardFile(source.folder / name, shard, self.shards[shard_id], is_cached, version)
        return self._files[shard_id]

    def _open_file(self, shard_id: int) -> None:
        file = self._files[shard_id]
        if file not in self._open:
            self.prepare_shard(shard_id)  # which also tells the cache that it is in use
            self._open.append(file)
            if len(self._open) > _OPEN_FILES:
                self._open.popleft().close()
        try:
            file.open()
        except FileNotFoundError:
            self.prepare_shard(shard_id)
            file.open()

    def _refusal(self, shard_id: int, problem: str) -> InputError:
        source, shard = self._entries[shard_id]
        return InputError(
            f"The shard {source.origin / stored_name(shard)} {problem}. Was the dataset converted again under this "
            "run? Then put the earlier one back and run the same command to resume, or start a new run. "
            "If not, restore the shard, or convert the corpus again."
        )
