"""Writes to a local or shared disk that are atomic, and conditional on request."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# What a file system answers when it has no hard links, or no locks.
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.ENOLCK, errno.EINVAL, errno.EBADF)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so that no reader ever sees half a file."""
    with _scratch_beside(path) as scratch:
        yield scratch
        os.replace(scratch, path)


def sync(path: Path) -> None:
    """Wait until the file is on the disk itself, so that it outlives a power cut."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def version_of(path: Path) -> str | None:
    try:
        return version_from(path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return None


def version_from(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}"


def write_if(path: Path, version: str | None, fill: Callable[[Path], object]) -> bool:
    """Put a file that `fill` writes in the place of this version. Of several who try at once, one succeeds."""
    if version_of(path) != version:
        return False
    with _scratch_beside(path) as scratch:
        fill(scratch)
        # Inodes are reused and the file system's clock is coarse, so a version could otherwise come back.
        os.utime(scratch, ns=(time.time_ns(),) * 2)
        sync(scratch)
        if version is None:
            try:
                os.link(scratch, path)
            except FileExistsError:
                return path.exists() and path.samefile(scratch)  # NFS says so too when it repeats a lost request
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
            else:
                return True
        try:
            with _locked(path if version else path.parent):
                if is_unchanged := version_of(path) == version:
                    os.replace(scratch, path)
        except FileNotFoundError:
            return False
        return is_unchanged


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock the file or folder itself, so that no lock file is left behind. NFS locks only what is open for writing."""
    descriptor = os.open(path, os.O_RDWR if path.is_file() and os.access(path, os.W_OK) else os.O_RDONLY)
    try:
        _flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        _flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile
        os.close(descriptor)


def _flock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
