"""A folder on disk or in object storage, behind one interface.

Every write is atomic, a missing file is `FileNotFoundError` and nothing else is, and each request is retried.
"""

import errno
import io
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import SystemRandom
from typing import BinaryIO, TypeVar

import tenacity

from data_tools.common import disk
from data_tools.common.buckets import clients, transfers
from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import Bucket, Denied, Expired, NoBucket, Outage, RequestError, Status
from data_tools.common.buckets.read_ahead import ReadAhead
from data_tools.common.disk import replacing, sync
from data_tools.common.errors import Failure, InputError
from data_tools.common.seekable import SeekableFile

log = logging.getLogger(__name__)
T = TypeVar("T")

# Seconds to keep retrying a request: briefly while a user waits for a command to start, long once work is at stake.
BRIEF = 10.0
PATIENT = 900.0
# Seconds that a connection may stay silent: the patience, but within these bounds.
TIMEOUTS = (10.0, 60.0)
_FEWEST_TRIES = 3


class StorageError(Failure):
    """Object storage did not answer, or answered with an error."""


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


@dataclass(frozen=True)
class Store:
    """A local path or a URL. `store / "a"` is the folder or file below it; names use forward slashes."""

    url: str
    patience: float = BRIEF

    def __post_init__(self) -> None:
        if self.is_remote:
            Address.parse(self.url)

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
    def parent(self) -> "Store":
        """The folder that holds this file."""
        return replace(self, url=self.url.rpartition("/")[0] if self.is_remote else str(self.path.parent))

    @property
    def place(self) -> str:
        """One spelling for all those that name this location."""
        if not self.is_remote:
            return str(self.path.resolve())
        try:
            return self._address.place
        except InputError:  # a subclass with URLs of its own
            return self.url.rstrip("/")

    def is_in(self, folder: "Store") -> bool:
        if self.is_remote or folder.is_remote:
            return self.place.startswith(f"{folder.place}/")
        return self.path.resolve().is_relative_to(folder.path.resolve())

    def absolute(self) -> "Store":
        """The same location, for a process with another working folder."""
        return self if self.is_remote else replace(self, url=str(self.path.absolute()))

    def patient(self) -> "Store":
        """The same location, with retries that outlast an outage of minutes."""
        return replace(self, patience=PATIENT)

    def read(self) -> bytes:
        if self.is_remote:
            with io.BytesIO() as file:
                self._get(file)
                return file.getvalue()
        try:
            return self.path.read_bytes()
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(self.url) from None

    def open(self, size: int | None = None) -> io.RawIOBase:
        """For reading, without a buffer. Giving the `size` of an object saves a request."""
        if not self.is_remote:
            return io.FileIO(self.path)

        def get(start: int, length: int) -> tuple[bytes, str]:
            return self._read_with(lambda request, key: request(lambda bucket: bucket.get(key, start, length)))

        return SeekableFile(size or self.status().size, ReadAhead(self.url, get).read_at)

    def status(self) -> Status:
        """The version and the size of this file."""
        if self.is_remote:
            return self._read_with(lambda request, key: request(lambda bucket: bucket.status(key)))
        file = self.path.stat()
        return Status(disk.version_from(file), file.st_size)

    def write(self, data: bytes) -> None:
        if self.is_remote:
            self._put(io.BytesIO(data))
            return
        with replacing(self.path) as scratch:
            scratch.write_bytes(data)
            sync(scratch)

    def download(self, path: Path) -> None:
        with replacing(path) as scratch:
            if self.is_remote:
                with scratch.open("wb") as file:
                    self._get(file)
            else:
                shutil.copyfile(self.path, scratch)

    def upload(self, path: Path) -> None:
        """Make this file a durable copy of `path`, which it may already be."""
        if self.is_remote:
            with path.open("rb") as file:
                self._put(file)
        elif self.path.resolve() == path.resolve():
            sync(path)
        else:
            with replacing(self.path) as scratch:
                shutil.copyfile(path, scratch)
                sync(scratch)

    def version(self) -> str | None:
        """A tag that changes when the file is replaced, or None if there is no such file."""
        if not self.is_remote:
            return disk.version_of(self.path)
        with self._requests("read") as request:
            return transfers.version_of(request, self._address.key)

    def write_if(self, data: bytes, version: str | None) -> bool:
        """Write only if the file still has this `version`, and say whether it was written.

        False can also mean that a first try arrived, its answer was lost, and another writer has replaced it since.
        """
        if self.is_remote:
            return self._put(io.BytesIO(data), is_conditional=True, version=version)
        return disk.write_if(self.path, version, lambda scratch: scratch.write_bytes(data))

    def upload_if(self, path: Path, version: str | None) -> bool:
        """As `write_if`, with the content of a file."""
        if self.is_remote:
            with path.open("rb") as file:
                return self._put(file, is_conditional=True, version=version)
        return disk.write_if(self.path, version, partial(shutil.copyfile, path))

    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative name, in order. Empty if there is no such folder."""
        return {name: status.size for name, status in self.listing().items()}

    def versions(self) -> dict[str, str]:
        """As `files`, with the `version` of each."""
        return {name: status.version for name, status in self.listing().items()}

    def listing(self) -> dict[str, Status]:
        """As `files`, with the `status` of each."""
        found: dict[str, Status] = {}
        if self.is_remote:
            self._at_each_key("list", lambda request, key: found.update(transfers.listing(request, key)))
        else:
            for folder, _, names in os.walk(self.path, onerror=_raise_unless_absent):
                for path in (Path(folder, name) for name in names):
                    with suppress(FileNotFoundError):  # removed since the listing
                        file = path.stat()
                        found[path.relative_to(self.path).as_posix()] = Status(disk.version_from(file), file.st_size)
        return dict(sorted(found.items()))

    def remove(self) -> None:
        """Delete this file, if it is there."""
        if self.is_remote:
            self._at_each_key("delete", lambda request, key: request(lambda bucket: bucket.delete(key)))
        else:
            self.path.unlink(missing_ok=True)

    def remove_folder(self) -> None:
        """Delete this folder and all that is in it, if it is there."""
        if self.is_remote:
            transfers.in_parallel(lambda name, _: (self / name).remove(), list(self.files()), transfers.PARTS_AT_ONCE)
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

    @property
    def _address(self) -> Address:
        return Address.parse(self.url)

    def _get(self, file: BinaryIO) -> None:
        self._read_with(partial(transfers.download, file=file))

    def _read_with(self, action: Callable[[transfers.Request, str], T]) -> T:
        address = self._address
        with self._requests("read") as request:
            with suppress(FileNotFoundError):
                if address.key:
                    return action(request, address.key)
            if address.path != address.key:
                with _ignoring_bad_keys():
                    return action(request, address.path)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)

    def _put(self, file: BinaryIO, is_conditional: bool = False, version: str | None = None) -> bool:
        try:
            with self._requests("write") as request:
                return transfers.upload(request, self._address, file, is_conditional, version)
        except NoBucket as error:
            raise InputError(f"Cannot write {self}: {error}. Create the bucket, or correct its name.") from None

    def _at_each_key(self, verb: str, action: Callable[[transfers.Request, str], None]) -> None:
        address = self._address
        with self._requests(verb) as request:
            if address.path != address.key:
                with _ignoring_bad_keys():
                    action(request, address.path)
            with suppress(FileNotFoundError):
                action(request, address.key)

    @contextmanager
    def _requests(self, verb: str) -> Iterator[transfers.Request]:
        """Yield a way to make requests, and put their errors in the user's terms."""
        try:
            yield partial(self._request, verb)
        except Denied as error:
            raise InputError(
                f"Cannot {verb} {self}: access is denied ({error}). Check the credentials in the environment."
            ) from None
        except RequestError as error:
            raise StorageError(
                f"Cannot {verb} {self}: {error}. Check the store and the network, then run the same command again."
            ) from None

    def _request(self, verb: str, action: Callable[[Bucket], T], abandoned: threading.Event | None = None) -> T:
        errors: list[object] = []
        times: list[float] = []

        def is_over(attempt: tenacity.RetryCallState) -> bool:
            errors.append(attempt.outcome and attempt.outcome.exception())
            times.append(time.monotonic())  # counted from the first failure, as a large part takes long itself
            denials = [error for error in errors if isinstance(error, Denied)]
            # One denial reloads the credentials. A second is final, unless new ones may yet be written.
            if len(denials) > 1 and not any(isinstance(denial, Expired) for denial in denials):
                return True
            if abandoned and abandoned.is_set():
                return True
            return len(errors) >= _FEWEST_TRIES and times[-1] - times[0] >= self.patience

        def warn(attempt: tenacity.RetryCallState) -> None:
            if len(errors) == 2:
                log.warning(f"Cannot {verb} {self} ({errors[-1]}). Trying again for up to {self.patience:.0f} s.")

        def pause(attempt: tenacity.RetryCallState) -> float:
            # Ranks that were throttled together must not return together. Training's random numbers are left alone.
            return min(2 ** min(attempt.attempt_number, 8) / 8, 15) * SystemRandom().uniform(0.75, 1)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Outage, Denied)),
            wait=pause,
            stop=is_over,
            before_sleep=warn,
            reraise=True,
        )
        return retrying(clients.ask, self._address, min(max(self.patience, TIMEOUTS[0]), TIMEOUTS[1]), action)


@contextmanager
def _ignoring_bad_keys() -> Iterator[None]:
    """Ignore a missing or refused key. Some stores hold keys with doubled slashes or dots, and others refuse them."""
    try:
        yield
    except (Outage, Denied):
        raise
    except (FileNotFoundError, RequestError):
        pass


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
