"""Runs the tasks of a conversion on a Dask cluster, which repeats those of a worker that it loses."""

import logging
import math
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from data_tools.common.errors import Failure, InputError, import_extra
from data_tools.common.storage import Store
from data_tools.common.workers import Pool, Workers

log = logging.getLogger(__name__)

T = TypeVar("T")
CONNECT_SECONDS = 10
_ENDING_SECONDS = 10  # how long to wait for running tasks after an error


@contextmanager
def cluster_at(address: str) -> Iterator["Cluster"]:
    distributed = import_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address, as in tcp://HOST:8786."
        ) from None
    with client:
        try:
            yield Cluster(client)
        except (distributed.KilledWorker, distributed.client.ClosedClientError, CancelledError, ImportError) as error:
            raise Failure(
                f"The cluster at {address} failed ({error}). Its workers need this composer-lm installed. "
                "Run the same command to resume."
            ) from None


class Cluster(Workers):
    def __init__(self, client: Any) -> None:
        self._client, self.threads = client, None
        self._logged: set[tuple[int, str]] = set()

    @property
    def count(self) -> int:  # type: ignore[override]
        return max(1, sum(self._client.nthreads().values()))

    def check_files(self, files: Sequence[Store]) -> None:
        """Find out whether every worker sees these files as this process does."""
        sizes = [file.status().size for file in files]
        if not self._client.nthreads():
            log.warning("The Dask scheduler has no workers yet. Waiting for one.")
            self._client.wait_for_workers(1)
        for worker, unseen in self._client.run(_first_unseen, files, sizes, on_error="return").items():
            if isinstance(unseen, ImportError):
                raise unseen
            if isinstance(unseen, str):
                log.warning(
                    f"The worker at {worker} cannot read {unseen}, so this process reads, filters and writes, and the "
                    "cluster only tokenizes. Put the inputs and --out in a store for which every worker has access."
                )
                self.share_files = False
                return

    def call(self, task: Callable[..., T], *arguments: Any) -> T:
        return self.submit(task, *arguments).result()

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return _Answer(self.hold(_with_log, task, *arguments), self._logged)

    def hold(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(task, *arguments, pure=False)

    def cancel(self, futures: list[Any], seconds: float) -> None:
        """Cancel tasks, and wait for those under way: Dask cannot stop them, and they write to the work folder."""
        keys, deadline = {future.key for future in futures}, time.monotonic() + seconds
        self._client.cancel(futures)
        while time.monotonic() < deadline and True in self._client.run(_is_running, keys, on_error="ignore").values():
            time.sleep(0.1)

    @contextmanager
    def pool(self, shared: Any, tasks: int) -> Iterator[Pool]:
        # Unlike scattered data, a task's result outlives a worker.
        theirs = self.hold(pickle.loads, pickle.dumps(shared)) if tasks else None
        with Workers(1).pool(None, 1) as here:
            yield _ClusterPool(self, theirs, self.hold if self.share_files else here.then)


class _ClusterPool(Pool):
    def __init__(self, cluster: Cluster, shared: Any, then: Callable[..., Any]) -> None:
        self._cluster, self._shared, self._then, self.width = cluster, shared, then, cluster.count

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self._cluster.submit(task, self._shared, *arguments)

    def hold(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self._cluster.hold(task, self._shared, *arguments)

    def then(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self._then(task, *arguments)

    def abandon(self, futures: list[Any], may_wait: bool) -> None:
        if futures:
            self._cluster.cancel([answer.future for answer in futures], math.inf if may_wait else _ENDING_SECONDS)


class _Answer:
    """A future whose task's log is repeated in this process, each line once."""

    def __init__(self, future: Any, logged: set[tuple[int, str]]) -> None:
        self.future, self._logged = future, logged

    def result(self) -> Any:
        value, lines = self.future.result()
        for line in lines:
            if line not in self._logged:
                self._logged.add(line)
                log.log(*line)
        return value


class _ThreadLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.lines.append((record.levelno, record.getMessage()))


def _with_log(task: Callable[..., T], *arguments: Any) -> tuple[T, list[tuple[int, str]]]:
    logger, handler = logging.getLogger("data_tools"), _ThreadLog()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        return task(*arguments), handler.lines
    finally:
        logger.removeHandler(handler)


def _is_running(keys: set[Any], dask_worker: Any) -> bool:
    return any(task.key in keys for task in dask_worker.state.executing)


def _first_unseen(files: Sequence[Store], sizes: list[int]) -> str | None:
    for file, size in zip(files, sizes, strict=True):
        try:
            if Store(file.url).status().size != size:
                return file.url
        except (OSError, Failure):
            return file.url
    return None
