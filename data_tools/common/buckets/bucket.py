"""The requests that every object store answers, and the ways in which they fail."""

import re
from abc import ABC, abstractmethod
from base64 import b64encode
from dataclasses import dataclass
from hashlib import md5
from typing import Any, NamedTuple

from data_tools.common.buckets.address import Address

WRITE_ID = "writeid"  # the name of `Write.id` in an object's metadata
CONNECTIONS = 64  # kept open for reuse, for several transfers at once


class RequestError(Exception):
    """A request failed, with a text that is safe to show."""

    def __init__(self, cause: object) -> None:
        text = str(cause).strip().partition("\n")[0] or type(cause).__name__
        super().__init__(re.sub(r"(?<=://)\S*@|\?[^\s'\"]+", "", text).rstrip("."))  # an endpoint's password or token


class Outage(RequestError):
    """The same request may succeed later."""


class Denied(RequestError):
    pass


class Expired(Denied):
    """The credentials were temporary, and something may be about to renew them."""


class Conflict(RequestError):
    """The condition of a write does not hold."""


class PastTheEnd(RequestError):
    """The range begins after the object's last byte."""


class Unsupported(RequestError):
    pass


class NoBucket(FileNotFoundError):
    pass


def error_for(status: int | None, cause: object) -> Exception:
    """What an HTTP status means on any store. None stands for a request that got no answer."""
    if status == 404:
        return FileNotFoundError(str(RequestError(cause)))
    if status in (None, 408, 409, 429) or (status and status >= 500 and status != 501):
        return Outage(cause)
    kinds = {401: Denied, 403: Denied, 412: Conflict, 416: PastTheEnd, 501: Unsupported}
    return kinds.get(status or 0, RequestError)(cause)


def content_md5(data: bytes) -> str:
    """The header by which a store refuses bytes that were damaged on the way."""
    return b64encode(md5(data, usedforsecurity=False).digest()).decode()


class Status(NamedTuple):
    version: str
    size: int
    write_id: str | None = None  # a listing leaves it out


@dataclass(frozen=True)
class Write:
    key: str
    size: int
    id: str  # stored with the object, so that we know our own write if its answer is lost
    is_conditional: bool
    version: str | None  # that a conditional write replaces; None if there must be no such object

    def condition(self, if_match: str, if_none_match: str) -> dict[str, str]:
        """The arguments for the HTTP headers of a conditional write, under the names that a library gives them."""
        if not self.is_conditional:
            return {}
        return {if_match: self.version} if self.version else {if_none_match: "*"}


class Bucket(ABC):
    """A client for any number of threads. It repeats no request: `Store` does, so that its time limit holds."""

    takes_parts_in_order = False

    def __init__(self, address: Address, timeout: float) -> None:
        """`timeout` is how many seconds a connection may stay silent."""
        self.name, self.timeout = address.bucket, timeout

    @staticmethod
    @abstractmethod
    def explain(error: Exception) -> Exception:
        """The library's error as a `RequestError` or a `FileNotFoundError`."""

    @abstractmethod
    def status(self, key: str) -> Status: ...

    @abstractmethod
    def get(self, key: str, start: int, length: int) -> tuple[bytes, str]:
        """Up to `length` bytes, and the version that they are from."""

    @abstractmethod
    def page(self, prefix: str, token: str | None) -> tuple[dict[str, Status], str | None]:
        """Some objects by key, and the token for the next page if there is one."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def put(self, write: Write, data: bytes) -> None: ...

    @abstractmethod
    def begin(self, write: Write) -> str:
        """Start an upload in parts, and give its id."""

    @abstractmethod
    def put_part(self, write: Write, upload: str, number: int, start: int, data: bytes) -> Any:
        """Give what `finish` needs to know of this part. Numbers begin at 1."""

    @abstractmethod
    def finish(self, write: Write, upload: str, parts: list[Any]) -> None: ...

    @abstractmethod
    def abort(self, write: Write, upload: str) -> None: ...
