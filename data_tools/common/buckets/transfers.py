"""Moves an object in parts, several at a time. Each part is a request of its own, so a failed one is repeated alone."""

import logging
import math
import os
import queue
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import Any, BinaryIO, Protocol, TypeVar

from data_tools.common.buckets import clients
from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import (
    Bucket,
    Conflict,
    NoBucket,
    PastTheEnd,
    RequestError,
    Status,
    Unsupported,
    Write,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

PART_BYTES = 16 * 2**20
PARTS_AT_ONCE = 8
_MOST_PARTS = 10_000  # of an upload, on S3 and OCI
_DOWNLOAD_STARTS = 3
_MARKERS = ("/", "_$folder$")

_without_conditions: dict[Hashable, str] = {}  # buckets without conditional writes, and who found out


class Request(Protocol):
    def __call__(self, action: Callable[[Bucket], T], abandoned: threading.Event | None = None) -> T:
        """Repeat `action` until it succeeds, time is up or `abandoned` is set."""


def in_parallel(task: Callable[[Any, threading.Event], T], items: Sequence[Any], threads: int) -> list[T]:
    """The results in order. The first error is raised at once, and sets the event that each task is given.

    The threads are daemons, unlike an executor's, so that a part which waits out an outage never delays an exit.
    """
    waiting, abandoned = list(enumerate(items))[::-1], threading.Event()
    outcomes: queue.SimpleQueue[tuple[int, T] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        while not abandoned.is_set():
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                outcomes.put((index, task(item, abandoned)))
            except BaseException as error:
                outcomes.put(error)
                return

    results = {}
    try:
        for _ in range(min(threads, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            if isinstance(outcome := outcomes.get(), BaseException):
                raise outcome
            results[outcome[0]] = outcome[1]
    finally:
        abandoned.set()
    return [results[index] for index in range(len(items))]


def version_of(request: Request, key: str) -> str | None:
    try:
        return request(lambda bucket: bucket.status(key)).version
    except FileNotFoundError:
        return None


def listing(request: Request, folder: str) -> dict[str, Status]:
    """Each object below the folder, by relative name. The markers of folders are left out."""
    found: dict[str, Status] = {}
    prefix, token = folder and f"{folder}/", None
    while True:
        page, token = request(methodcaller("page", prefix, token))
        found |= {key.removeprefix(prefix): status for key, status in page.items() if not key.endswith(_MARKERS)}
        if not token:
            return found


def download(request: Request, key: str, file: BinaryIO) -> None:
    """Fill the file with one version of the object. If that is replaced on the way, begin again."""
    for _ in range(_DOWNLOAD_STARTS):
        file.seek(0)
        file.truncate()
        if _download_one_version(request, key, file):
            return
    raise RequestError("it is replaced faster than it can be read")


def _download_one_version(request: Request, key: str, file: BinaryIO) -> bool:
    try:
        first, version = request(lambda bucket: bucket.get(key, 0, PART_BYTES))
    except PastTheEnd:  # the object is empty
        return True
    if file.write(first) != PART_BYTES:  # most objects end here, after one request
        return True
    status, lock, replaced = request(lambda bucket: bucket.status(key)), threading.Lock(), threading.Event()

    def fetch(start: int, abandoned: threading.Event) -> None:
        if replaced.is_set():
            return
        try:
            data, its_version = request(lambda bucket: bucket.get(key, start, PART_BYTES), abandoned)
        except PastTheEnd:
            data, its_version = b"", ""
        if its_version != version:
            replaced.set()
        elif len(data) != min(PART_BYTES, status.size - start):
            raise RequestError("the store answered with other bytes than those asked for")
        with lock:
            file.seek(start)
            file.write(data)

    if status.version != version:
        return False
    in_parallel(fetch, range(PART_BYTES, status.size, PART_BYTES), PARTS_AT_ONCE)
    return not replaced.is_set()


def upload(request: Request, address: Address, file: BinaryIO, is_conditional: bool, version: str | None) -> bool:
    """Store the file, and say whether its condition held."""
    write = Write(address.key, file.seek(0, os.SEEK_END), uuid.uuid4().hex, is_conditional, version)
    try:
        if write.size > PART_BYTES:
            _upload_parts(request, address, file, write)
        else:
            file.seek(0)
            data = file.read()
            _commit(request, address, write, lambda bucket, write: bucket.put(write, data))
    except NoBucket:
        raise
    except (Conflict, FileNotFoundError) as error:
        with suppress(FileNotFoundError):  # a try whose answer was lost makes the next one fail like this
            if request(lambda bucket: bucket.status(write.key)).write_id == write.id:
                return True
        if is_conditional and (version or isinstance(error, Conflict)):
            return False
        raise RequestError(error) from None
    return True


def _upload_parts(request: Request, address: Address, file: BinaryIO, write: Write) -> None:
    length, lock = PART_BYTES * math.ceil(write.size / PART_BYTES / _MOST_PARTS), threading.Lock()
    upload = request(lambda bucket: bucket.begin(write))

    def send(start: int, abandoned: threading.Event) -> Any:
        with lock:
            file.seek(start)
            data = file.read(length)
        if len(data) != min(length, write.size - start):
            raise RequestError("the file changed while it was being uploaded")
        return request(lambda bucket: bucket.put_part(write, upload, start // length + 1, start, data), abandoned)

    try:
        threads = 1 if clients.bucket_class(address).takes_parts_in_order else PARTS_AT_ONCE
        parts = in_parallel(send, range(0, write.size, length), threads)
        _commit(request, address, write, lambda bucket, write: bucket.finish(write, upload, parts))
    except BaseException as error:
        one_try = threading.Event()
        if not isinstance(error, Conflict):  # the store may be down, or a user may be waiting
            one_try.set()
        with suppress(Exception):
            request(lambda bucket: bucket.abort(write, upload), one_try)
        raise


def _commit(request: Request, address: Address, write: Write, action: Callable[[Bucket, Write], None]) -> None:
    """Make the request that creates the object. A store without conditions is asked for the version just before."""
    identity = clients.identity(address)
    if write.is_conditional and identity not in _without_conditions:
        try:
            return request(lambda bucket: action(bucket, write))
        except Unsupported:
            if _without_conditions.setdefault(identity, write.id) == write.id:
                log.warning(
                    f"{address.scheme}://{address.bucket} has no conditional writes, so two jobs that write one file "
                    "at the same moment can overwrite each other. Run only one job at a time in each folder."
                )
    if write.is_conditional and version_of(request, write.key) != write.version:
        raise Conflict("the object has changed")
    return request(lambda bucket: action(bucket, replace(write, is_conditional=False)))
