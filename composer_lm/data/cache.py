"""Downloaded shards on the local disk.

The folder itself is the only state, and a lock is released when its holder dies. So any number of ranks, workers and
runs can share a cache, and a killed one leaves nothing that could stop the next.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def locked(shard: Path) -> BaseFileLock:
    return FileLock(shard.with_name(f".{shard.name}.lock"))


def _last_use(shard: Path) -> Path:
    """An empty file whose time is the shard's last use. Touching the shard itself would have it verified again."""
    return shard.with_name(f".{shard.name}.used")


class ShardCache:
    """The shards in `folders`, together kept under `limit` bytes by removing those longest unused.

    With `is_shard`, no other file is ever removed.
    """

    def __init__(self, folders: list[Path], limit: int | None, is_shard: Callable[[Path], bool] | None = None) -> None:
        self.is_shard = is_shard
        self.folders = set(folders)
        self.limit = limit

    def ensure(self, shard: Path, size: int, fetch: Callable[[], None], wait: bool = True) -> None:
        """Call `fetch` unless the shard is here, or another process is bringing it."""
        if self._use(shard):
            return
        try:
            lock = locked(shard).acquire(blocking=wait)
        except Timeout:
            return
        with lock:
            if not shard.exists():
                for abandoned in shard.parent.glob(f".{shard.name}*.tmp"):
                    abandoned.unlink()
                self._make_room(size)
                fetch()
                self._make_room(0)  # others may have been fetching too

    def reserve(self, sizes: dict[Path, int]) -> list[Path]:
        """Keep those of these shards that are here, and make room for all the others, which it returns."""
        missing = [shard for shard in sizes if not self._use(shard)]
        if missing:
            self._make_room(sum(sizes[shard] for shard in missing), keep=sizes)
        return missing

    def _use(self, shard: Path) -> bool:
        if (is_here := shard.exists()) and self.limit is not None:
            _last_use(shard).touch()
        return is_here

    def _make_room(self, size: int, keep: Collection[Path] = ()) -> None:
        if self.limit is None:
            return
        shards = []
        for path in (path for folder in self.folders for path in folder.glob("[!.]*.mds*")):
            if self.is_shard is None or self.is_shard(path):
                with suppress(FileNotFoundError):
                    status, use = path.stat(), _last_use(path)
                    used = max(status.st_mtime_ns, use.stat().st_mtime_ns if use.exists() else 0)
                    shards.append((used, status.st_size, path))
        excess = sum(taken for _, taken, _ in shards) + size - self.limit
        for _, taken, path in sorted(shards):
            if excess <= 0:
                break
            if path not in keep:
                path.unlink(missing_ok=True)
                _last_use(path).unlink(missing_ok=True)
                excess -= taken
