"""One client for each bucket, shared by the threads of a process and never by two processes."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import Bucket, Denied, RequestError
from data_tools.common.errors import Failure

T = TypeVar("T")

_VARIABLES = ("AWS_", "S3_", "MOSAICML_STREAMING_", "GCS_", "GOOGLE_", "STORAGE_EMULATOR_", "AZURE_", "OCI")
_CLASSES = {"s3": ("s3", "S3"), "gs": ("gcs", "Gcs"), "azure": ("azure", "Azure"), "oci": ("oci", "Oci")}

_clients: dict[Hashable, Bucket] = {}
_lock = threading.Lock()


def _reset_after_fork() -> None:
    """Drop the parent's clients and lock in a forked process, which must not share its connections."""
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def identity(address: Address) -> Hashable:
    """What tells one bucket from another: its name, and the settings that choose the server and the account."""
    settings = frozenset((name, os.environ.get(name)) for name in os.environ if name.startswith(_VARIABLES))
    return replace(address, path=""), settings


def bucket_class(address: Address) -> type[Bucket]:
    module, name = _CLASSES[address.scheme]
    has_hmac = os.environ.get("GCS_KEY") and os.environ.get("GCS_SECRET")
    if address.scheme == "gs" and has_hmac and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        module, name = "s3", "GcsByHmac"
    return getattr(import_module(f"{__package__}.{module}"), name)  # each library is slow to import


def ask(address: Address, timeout: float, action: Callable[[Bucket], T]) -> T:
    """Try a request once. After a denial, the next try gets a new client, which reads the credentials anew."""
    kind, name = bucket_class(address), (identity(address), timeout)
    try:
        with _lock:
            if (bucket := _clients.get(name)) is None:
                bucket = _clients[name] = kind(address, timeout)
        return action(bucket)
    except (Failure, RequestError, MemoryError):
        raise
    except Exception as error:
        explained = kind.explain(error)
        if isinstance(explained, Denied):
            _clients.pop(name, None)
        raise explained from None  # the library's own text may hold a token
