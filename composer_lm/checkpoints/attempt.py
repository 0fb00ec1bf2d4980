"""One writer for a `save_folder`. Each start of a run is an attempt, and the newest takes the folder over.

An older attempt may still live, and may be paused between any two of its requests. So it is not enough that it asks
whether it owns the folder before it writes. The write itself must fail if it comes too late:

- In object storage it notes the file's version, then asks, and then writes on the condition that the version holds.
- On a disk it stages the file in a folder of its own, then asks, and then moves the file into place. A newer attempt
  removes that folder before it reads any checkpoint.
"""

import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

from data_tools.common.errors import Failure, InputError
from data_tools.common.storage import StorageError, Store, sync

OWNER = ".owner.json"
FORMAT_VERSION = 1
_STAGING = re.compile(r"\.attempt-[0-9a-f]{32}")
_POLL_SECONDS = 5.0
_TRIES = 10


class Superseded(Failure):
    """A newer attempt has taken the run over."""


def read_owner(store: Store) -> dict[str, Any]:
    """The newest attempt's `attempt`, `run_name`, `place` and `process`. Empty if none has been recorded."""
    try:
        owner = json.loads((store / OWNER).read())
        if owner["format_version"] > FORMAT_VERSION:
            raise InputError(f"{store} was written by a newer composer-lm. Upgrade it.")
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{store / OWNER} is damaged. Delete that file.") from None
    return owner


def check_run_name(store: Store, run_name: str) -> None:
    """Refuse a folder that another run has used. One that was moved or copied here may take a new name."""
    owner = read_owner(store)
    if owner.get("place") == store.place and owner["run_name"] != run_name:
        raise InputError(
            f"{store} belongs to the run '{owner['run_name']}'. Give this one its own save_folder. "
            f"If you have deleted that run, delete {store / OWNER} too."
        )


def take_over(store: Store, run_name: str, may_rename: bool = False) -> str:
    """Become the folder's one writer. Returns the new attempt's id."""
    attempt, process = uuid.uuid4().hex, f"process {os.getpid()} on {platform.node()}"
    owner = {"format_version": FORMAT_VERSION, "attempt": attempt, "run_name": run_name, "place": store.place}
    file, data = store / OWNER, json.dumps(owner | {"process": process}, indent=2).encode()
    _until_written(file, partial(file.write_if, data), lambda: None if may_rename else check_run_name(store, run_name))
    for folder in () if store.is_remote else store.path.iterdir():
        if _STAGING.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
    return attempt


class Attempt:
    """Writes to the folder for as long as no newer attempt has taken it over. Without an `id`, it always does."""

    def __init__(self, store: Store, id: str | None = None) -> None:
        self.store, self.id = store, id
        self._superseded: Superseded | None = None
        self._poller, self._polled = Thread(), time.monotonic()

    @property
    def staging(self) -> Path:
        """The attempt's own folder in a store on disk."""
        return self.store.path / f".attempt-{self.id}"

    def check(self, store: Store | None = None) -> None:
        """Raise `Superseded` if a newer attempt owns the folder. `store` is that folder, with other retry limits."""
        owner = read_owner(store or self.store) if self.id and not self._superseded else {}
        if owner and owner["attempt"] != self.id:
            self._superseded = Superseded(
                f"A newer attempt ({owner['process']}) has taken over the run in {self.store}, so this one has stopped "
                "and saves nothing more. Do not start it again while the other is running."
            )
        if self._superseded:
            raise self._superseded

    def is_superseded(self) -> bool:
        """Whether a newer attempt is known to own the folder. A store that does not answer counts as no."""
        with suppress(Failure, OSError):
            self.check(Store(self.store.url))
        return self._superseded is not None

    def poll(self) -> None:
        """A `check` that is cheap enough for every step: it asks every few seconds, and never waits for a network."""
        if time.monotonic() - self._polled >= _POLL_SECONDS and not self._poller.is_alive():
            self._polled = time.monotonic()
            if self.store.is_remote:
                self._poller = Thread(target=self.is_superseded, name="owner", daemon=True)
                self._poller.start()
            else:
                self.is_superseded()
        if self._superseded:
            raise self._superseded

    def put(self, file: Store, path: Path) -> None:
        """Store a staged file."""
        if not self.id:
            file.upload(path)
        elif file.is_remote:
            _until_written(file, partial(file.upload_if, path), partial(self.check, self._as_patient_as(file)))
        else:
            try:
                sync(path)
                self.check()
                file.path.parent.mkdir(parents=True, exist_ok=True)
                os.replace(path, file.path)
            except FileNotFoundError:
                self.check()
                raise

    def write(self, file: Store, data: bytes) -> None:
        if not self.id:
            file.write(data)
        elif file.is_remote:
            _until_written(file, partial(file.write_if, data), partial(self.check, self._as_patient_as(file)))
        else:
            Store(str(self.staging / file.path.name)).write(data)
            self.put(file, self.staging / file.path.name)

    def _as_patient_as(self, file: Store) -> Store:
        return Store(self.store.url, file.patience)


def _until_written(file: Store, write_if: Callable[[str | None], bool], check: Callable[[], None]) -> None:
    for _ in range(_TRIES):
        version = file.version()
        check()
        if write_if(version):
            return
    raise StorageError(f"Cannot write {file}: it changed {_TRIES} times meanwhile. Stop whatever else writes there.")
