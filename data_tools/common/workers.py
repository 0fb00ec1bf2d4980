"""Where the tasks of a conversion run on one machine. `cluster.py` has the same interface for Dask."""

import fcntl
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from data_tools.common.cores import tokenizer_threads
from data_tools.common.errors import Failure

T = TypeVar("T")
_LIGHT_TASK_THREADS = 4

_shared: Any = None  # in a forked worker


class Pool:
    """Runs tasks that all take one shared, large value as their first argument."""

    def __init__(self, submit: Callable[..., Future], light: Executor, width: int) -> None:
        self._submit, self._light = submit, light
        self.width = width  # how many tasks run in parallel; 0 if they run in the caller

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(task, *arguments)

    def hold(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        """As `submit`, for a large result that only `then` will use."""
        return self._submit(task, *arguments)

    def then(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run a light task, without the shared value, on the machine that holds the results of its future arguments."""
        return self._light.submit(
            lambda: task(*(each.result() if hasattr(each, "result") else each for each in arguments))
        )

    def abandon(self, futures: list[Any], may_wait: bool) -> None:
        """These tasks are no longer needed. On one machine they end with their pool."""

    def map(self, task: Callable[..., T], items: Iterable[Any]) -> Iterator[T]:
        return results_in_order((self.submit(task, item) for item in items), 2 * self.width)


class Workers:
    """Forked processes on Linux. Threads elsewhere, where forking is unsafe and spawning reruns the user's script."""

    share_files = True  # whether they can read the inputs, and write the output

    def __init__(self, count: int) -> None:
        self.count = count
        self.threads: int | None = count  # that one long task may use; None for all the cores where it runs

    def call(self, task: Callable[..., T], *arguments: Any) -> T:
        """Run one long task."""
        return task(*arguments)

    @contextmanager
    def pool(self, shared: Any, tasks: int) -> Iterator[Pool]:
        count = min(self.count, tasks)
        with tokenizer_threads(1), ThreadPoolExecutor(_LIGHT_TASK_THREADS) as light:  # the library adds no threads
            if count < 2:
                yield Pool(partial(_run_now, shared), light, 0)
            elif sys.platform == "linux" and not multiprocessing.current_process().daemon:
                with _processes(shared, count) as processes:
                    yield Pool(lambda *call: processes.submit(_run_with_shared, *call), light, count)
            else:
                with ThreadPoolExecutor(count) as threads, ExitStack() as at_exit:
                    at_exit.callback(threads.shutdown, cancel_futures=True)
                    yield Pool(lambda task, *arguments: threads.submit(task, shared, *arguments), light, count)


def ahead_of(items: Iterable[T], ahead: int) -> Iterator[T]:
    """Each item, once `ahead` later ones have been made."""
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > ahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def results_in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """Yield results in order, with at most `ahead` waiting. `Executor.map` would read all the input into memory."""
    return (future.result() for future in ahead_of(futures, ahead))


def _run_now(shared: Any, task: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(task(shared, *arguments))
    return future


@contextmanager
def _processes(shared: Any, count: int) -> Iterator[Executor]:
    processes = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _init_worker, (shared,))
    results: Any = processes._result_queue
    with suppress(OSError):  # a wider pipe, as megabytes of ids come through it
        fcntl.fcntl(results._reader.fileno(), fcntl.F_SETPIPE_SZ, 2**20)
    try:
        yield processes
    except BrokenExecutor:
        raise Failure(
            "A worker process has died, perhaps for lack of memory. Run the same command to resume, with fewer "
            "--workers if it happens again."
        ) from None
    finally:
        # A task may take hours, and nothing is left to wait for. Before Python 3.14 there is no public way to end one.
        for process in list(processes._processes.values()):
            process.kill()
        results._writer.close()  # or `shutdown` would wait for the rest of a half-sent result
        processes.shutdown(cancel_futures=True)


def _init_worker(shared: Any) -> None:
    global _shared
    _shared = shared
    gc.freeze()  # or else every collection walks, and so copies, what the parent has built
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then ends its workers
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_with_shared(task: Callable[..., T], *arguments: Any) -> T:
    return task(_shared, *arguments)
