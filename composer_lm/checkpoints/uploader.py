"""Turning a snapshot or written files into a complete checkpoint in the background, while training continues."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Queue
from threading import Event, Semaphore, Thread
from typing import Any

from composer_lm.checkpoints.attempt import Attempt
from composer_lm.checkpoints.record import FILENAME, SHARED, Record, measure
from composer_lm.checkpoints.store import CheckpointStore, in_parallel
from composer_lm.distributed.collectives import Ranks
from data_tools.common.errors import Failure
from data_tools.common.old_names import renamed_arguments

Files = dict[str, dict[str, Any]]  # name -> `measure`


class Uploader:
    """A thread on each rank, which does its tasks in order. After one has failed, the later ones fail with it.

    It is a daemon, unlike an executor's, so that a process whose run has failed need not wait for a store or a rank.
    """

    @renamed_arguments(shelf="checkpoints", on_published="on_complete")
    def __init__(
        self,
        checkpoints: CheckpointStore,
        ranks: Ranks,
        on_complete: Callable[[Record], None],
        attempt: Attempt | None = None,
    ) -> None:
        self.checkpoints = checkpoints
        self.ranks = ranks
        self.on_complete = on_complete
        self.attempt = attempt or Attempt(checkpoints.store)
        self._tasks: Queue[tuple[Callable[[], Any], Future[Any]] | None] = Queue()
        self._room = Semaphore(2)  # checkpoints on their way, so that a slow store cannot fill the disk
        self._is_written = Event()
        self._is_written.set()
        self._error: BaseException | None = None
        self._thread = Thread(target=self._work, name="uploader", daemon=True)
        self._thread.start()

    def wait_for_memory(self) -> None:
        """Wait until the last snapshot is on the disk, so that there are never two in memory."""
        while not self._is_written.wait(0.2):
            self.check()

    def upload(
        self,
        record: Record,
        folder: Path,
        names: list[str],
        write: Callable[[Any], list[str]] = lambda group: [],
        inherit: Callable[[], Files] = dict,
        check: Callable[[Ranks], None] = lambda ranks: None,
    ) -> Future[Record]:
        """Each rank checksums and uploads its own files. When all have, rank 0 writes the record.

        Before that, `check` may raise on all ranks, and then `write` adds files to the folder, given a process group.
        `inherit` gives the shared files of earlier checkpoints that this one uses too.
        """
        while not self._room.acquire(timeout=0.2):
            self.check()
        self._is_written.clear()
        self._submit(partial(check, self.ranks))
        return self._submit(partial(self._complete, record, folder, names, write, inherit))

    publish = upload  # its name in the first release

    def afterwards(self, task: Callable[[], None]) -> Future[None]:
        """Have rank 0 do something, once the checkpoints that came before it are complete."""
        return self._submit(partial(self.ranks.first, task))

    def wait(self) -> None:
        self._tasks.join()
        self.check()

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """End the thread. If it is still busy, it ends by itself when it is done."""
        is_idle = not self._tasks.unfinished_tasks
        self._tasks.put(None)
        if is_idle:
            self._thread.join()
            self.ranks.close()

    def _submit(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # one rank cannot cancel what the others wait for
        self._tasks.put((task, future))
        return future

    def _work(self) -> None:
        for task, future in iter(self._tasks.get, None):
            try:
                self.check()
                future.set_result(task())
            except BaseException as error:
                self._error = error
                future.set_exception(error)
            finally:
                self._tasks.task_done()

    def _complete(
        self,
        record: Record,
        folder: Path,
        names: list[str],
        write: Callable[[Any], list[str]],
        inherit: Callable[[], Files],
    ) -> Record:
        store, results = self.checkpoints.store, []
        try:
            self.ranks.each(lambda: results.extend(write(self.ranks.group)))
            self._is_written.set()
            parts = self.ranks.each(partial(self._upload_files, record, folder, [*results, *names]))
        except Failure:
            if not store.is_remote:
                self.attempt.check()  # a newer attempt removes the folder that is being written
            raise
        finally:
            if (store.is_remote or self.attempt.id) and self.ranks.world.local_rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
        files = {name: measures for part in parts for name, measures in part.items()}
        shared = {name.removeprefix(f"{SHARED}/"): files.pop(name) for name in list(files) if _is_shared(name)}
        record = replace(record, files=files, shared=inherit() | shared)
        self.ranks.first(partial(self._write_record, record))
        self.on_complete(record)
        self._room.release()
        return record

    def _upload_files(self, record: Record, folder: Path, names: list[str]) -> Files:
        store = self.checkpoints.store

        def upload(name: str) -> dict[str, Any]:
            measures = measure(folder / name)
            self.attempt.put(store / name if _is_shared(name) else store / record.name / name, folder / name)
            return measures

        try:
            return dict(zip(names, in_parallel(upload, names), strict=True))
        except OSError as error:
            raise Failure(f"Cannot complete the checkpoint in {folder}: {error}. The older ones are intact.") from None

    def _write_record(self, record: Record) -> None:
        self.attempt.write(self.checkpoints.store / record.name / FILENAME, record.encode())


def _is_shared(name: str) -> bool:
    return name.startswith(f"{SHARED}/")
