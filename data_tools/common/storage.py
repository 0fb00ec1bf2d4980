"""A folder on disk or in object storage, behind one interface.

Every write is atomic, a missing file is `FileNotFoundError` and nothing else is, and outages are retried.
"""

import errno
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from data_tools.common.errors import Failure, InputError, import_extra

log = logging.getLogger(__name__)
T = TypeVar("T")

# URL scheme -> its fsspec protocol, the package that implements it, and our extra that installs that.
_BACKENDS = {
    "s3": ("s3", "s3fs", ""),
    "gs": ("gcs", "gcsfs", "gcs"),
    "azure": ("abfs", "adlfs", "azure"),
    "oci": ("oci", "ocifs", "oci"),
}
# Seconds to keep retrying: briefly while a user waits for a command to start, long once work is at stake.
BRIEF = 10.0
PATIENT = 900.0


class StorageError(Failure):
    """Object storage did not answer, or answered with an error."""


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so that no reader ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until the file is on the disk itself, so that it outlives a power cut."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@dataclass(frozen=True)
class Store:
    """A local path or a URL. `store / "a"` is the folder or file below it; names use forward slashes."""

    url: str
    patience: float = BRIEF

    def __post_init__(self) -> None:
        if not self.is_remote:
            return
        parts = urlsplit(self.url)
        if parts.scheme not in _BACKENDS:
            schemes = ", ".join(f"{scheme}://" for scheme in _BACKENDS)
            raise InputError(f"{parts.scheme}:// is not a kind of storage we can use. Give a folder, or {schemes}.")
        if ":" in parts.netloc or parts.query:
            raise InputError(
                f"A {parts.scheme}:// URL holds a password, port or query. Write {parts.scheme}://BUCKET/PREFIX, "
                "and give credentials and the endpoint (S3_ENDPOINT_URL) in the environment."
            )

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Store":
        return replace(self, url=f"{self.url.rstrip('/')}/{name}") if name else self

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    @property
    def path(self) -> Path:
        """Where a local store is on disk."""
        return Path(self.url).expanduser()

    @property
    def place(self) -> str:
        """One spelling for all those that name this location."""
        return self.url.rstrip("/") if self.is_remote else str(self.path.resolve())

    def is_in(self, folder: "Store") -> bool:
        if self.is_remote or folder.is_remote:
            return self.place.startswith(f"{folder.place}/")
        return self.path.resolve().is_relative_to(folder.path.resolve())

    def patient(self) -> "Store":
        """The same location, with retries that outlast an outage of minutes."""
        return replace(self, patience=PATIENT)

    def read(self) -> bytes:
        if self.is_remote:
            return self._request("read", lambda fs, key: fs.cat_file(key))
        try:
            return self.path.read_bytes()
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(self.url) from None

    def write(self, data: bytes) -> None:
        if self.is_remote:
            self._put(lambda fs, key: fs.pipe_file(key, data))
            return
        with replacing(self.path) as scratch:
            scratch.write_bytes(data)
            sync(scratch)

    def download(self, path: Path) -> None:
        with replacing(path) as scratch:
            if self.is_remote:
                self._request("read", lambda fs, key: fs.get_file(key, str(scratch)))
            else:
                shutil.copyfile(self.path, scratch)

    def upload(self, path: Path) -> None:
        """Make this file a durable copy of `path`, which it may already be."""
        if self.is_remote:
            self._put(lambda fs, key: fs.put_file(str(path), key))
        elif self.path.resolve() == path.resolve():
            sync(path)
        else:
            with replacing(self.path) as scratch:
                shutil.copyfile(path, scratch)
                sync(scratch)

    def version(self) -> str | None:
        """A tag that changes when the file is replaced, or None if there is no such file."""
        try:
            if self.is_remote:
                return self._request("read", lambda fs, key: fs.info(key).get("ETag"))
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return f"{status.st_ino}-{status.st_mtime_ns}"

    def write_if(self, data: bytes, version: str | None) -> bool:
        """Write only if the file still has this `version`, and say whether it was written.

        False can also mean that a first try arrived and only its answer was lost.
        """
        if not self.is_remote:
            if is_unchanged := self.version() == version:
                self.write(data)
            return is_unchanged

        def put(fs: Any, key: str) -> bool:
            bucket, name, _ = fs.split_path(key)
            condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
            try:
                fs.call_s3("put_object", Bucket=bucket, Key=name, Body=data, **condition)
            except OSError as error:
                if "PreconditionFailed" in repr(error.__cause__):
                    return False
                raise
            return True

        return self._request("write", put)

    def upload_if(self, path: Path, version: str | None) -> bool:
        """As `write_if`, with the content of a file."""
        return self.write_if(path.read_bytes(), version)

    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative name, in order. Empty if there is no such folder."""
        if not self.is_remote:
            found = {}
            for folder, _, names in os.walk(self.path, onerror=_raise_unless_absent):
                for path in (Path(folder, name) for name in names):
                    with suppress(FileNotFoundError):  # removed since the listing
                        found[path.relative_to(self.path).as_posix()] = path.stat().st_size
            return dict(sorted(found.items()))

        def below(fs: Any, key: str) -> dict[str, int]:
            listing = sorted(fs.find(key, detail=True).items())
            return {name[len(key) + 1 :]: info["size"] for name, info in listing if name.startswith(f"{key}/")}

        try:
            return self._request("list", below)
        except FileNotFoundError:
            return {}

    def remove(self) -> None:
        """Delete this file, if it is there."""
        with suppress(FileNotFoundError):
            if self.is_remote:
                self._request("delete", lambda fs, key: fs.rm_file(key))
            else:
                self.path.unlink()

    def remove_folder(self) -> None:
        """Delete this folder and all that is in it, if it is there."""
        if self.is_remote:
            for name in self.files():
                (self / name).remove()
        elif self.path.exists():
            shutil.rmtree(self.path)

    def check_writable(self) -> None:
        """Write and remove an empty file, so that an unwritable location fails before any work is done."""
        probe = self / f".probe-{uuid.uuid4().hex[:8]}"
        try:
            probe.write(b"")
            probe.remove()
        except OSError as error:
            raise InputError(f"Cannot write to {self}: {error.strerror}. Choose another place.") from None

    def _put(self, action: Callable[[Any, str], None]) -> None:
        try:
            self._request("write", action)
        except FileNotFoundError as error:
            raise InputError(f"Cannot write {self}: {error}. Create the bucket, or correct its name.") from None

    def _request(self, verb: str, action: Callable[[Any, str], T]) -> T:
        def warn(attempt: tenacity.RetryCallState) -> None:
            if attempt.attempt_number == 2 and attempt.outcome:
                cause = attempt.outcome.exception()
                log.warning(f"Cannot {verb} {self} ({cause}). Trying again for up to {self.patience:.0f} s.")

        failures: list[float] = []

        def is_out_of_time(attempt: tenacity.RetryCallState) -> bool:
            failures.append(time.monotonic())  # counted from the first failure, as a large transfer takes long itself
            return failures[-1] - failures[0] >= self.patience

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_exponential(multiplier=0.25, max=15),
            stop=is_out_of_time,
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(lambda: action(*self._filesystem()))
        except Exception as error:
            if _is_passed_through(error):
                raise
            if _is_denial(error):
                raise InputError(
                    f"Cannot {verb} {self}: access is denied ({error}). Check the credentials in the environment."
                ) from None
            raise StorageError(
                f"Cannot {verb} {self}: {error}. Check the store and the network, then run the same command again."
            ) from error

    def _filesystem(self) -> tuple[Any, str]:
        import fsspec

        scheme, _, key = self.url.partition("://")
        protocol, package, extra = _BACKENDS[scheme]
        options: dict[str, Any] = {"use_listings_cache": False}
        if scheme == "s3":
            # Streaming and Composer read S3_ENDPOINT_URL; without it, botocore reads AWS_ENDPOINT_URL itself.
            options["endpoint_url"] = os.environ.get("S3_ENDPOINT_URL") or None
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        else:
            import_extra(package, extra, f"{scheme}://")
        filesystem = fsspec.filesystem(protocol, **options)  # cached by fsspec, for each process
        filesystem.retries = 1  # retries are ours alone, so that `patience` holds
        return filesystem, key.rstrip("/")


def _is_denial(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def _is_passed_through(error: BaseException) -> bool:
    """Whether the error is no fault of the store, so that it is neither retried nor reworded."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_disk_full or isinstance(error, FileNotFoundError | Failure)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, Exception) and not _is_passed_through(error) and not _is_denial(error)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
