"""The one owner of a run's checkpoints: it finds, saves, restores and removes them."""

import logging
import shutil
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from composer import Logger, State

from composer_lm.checkpoints.attempt import Attempt, take_over
from composer_lm.checkpoints.record import SHARED, Damaged, Record, is_history, new_shared_folder
from composer_lm.checkpoints.retention import Inventory, Retention
from composer_lm.checkpoints.snapshot import Snapshot, fingerprints, frozen_weights
from composer_lm.checkpoints.state_io import files_for_shards, load_state
from composer_lm.checkpoints.store import Checkpoint, CheckpointStore, age_order
from composer_lm.checkpoints.uploader import Files, Uploader
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.wrappers import plain_name
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 600
_LAST_PRUNE_SECONDS = 10  # short, as the next attempt removes whatever is left


class CheckpointManager:
    """All ranks call each method at the same point. Without a `save_folder`, it can only load other runs' checkpoints.

    `scratch` is this node's folder for files on their way to and from object storage. `shard_degree` is the number of
    parts into which the model that will be restored is cut.
    """

    def __init__(
        self, save_folder: str | None, scratch: Path, ranks: Ranks, keep: int = -1, shard_degree: int = 1
    ) -> None:
        self.saved = CheckpointStore(Store(save_folder)) if save_folder else None
        self.downloads, self.uploads, self.ranks = scratch / "download", scratch / "upload", ranks
        self.shard_degree = shard_degree
        self.attempt = Attempt(Store(save_folder or "").patient())
        self.retention = Retention(keep, damaged=set())
        self.on_complete: Callable[[Record], None] = lambda record: None  # runs on the uploader's thread
        self.newest: Record | None = None  # the run's own checkpoint that was saved or restored last
        self.uploader: Uploader | None = None
        self._completed: Record | None = None  # `newest` with its files, once the uploader has come that far
        self._frozen: dict[str, int] = {}  # the fingerprints of the weights that `newest` has in the shared folder
        self._saving: Future[Record] | None = None
        self._pruning: Future[None] | None = None
        self._inventory: Inventory | None = None
        self._is_pruned = False

    def take_over(self, run_name: str, may_rename: bool = False) -> None:
        """Become the one writer of the `save_folder`. Any older attempt stops, and can harm no checkpoint."""
        if self.saved:
            self.attempt.id = self.ranks.first(partial(take_over, self.saved.store, run_name, may_rename))

    def complete(self) -> list[str]:
        """The names of the complete checkpoints, oldest first."""
        return self.ranks.first(self.saved.complete) if self.saved else []

    def fetch(self, folder: Store, whole: bool = False) -> Checkpoint:
        """Bring any run's checkpoint to the local disk. It is `Damaged` unless it verifies on every node.

        Unless it is wanted `whole`, a node takes only those files of a sharded one that its own ranks will read.
        """
        world, degree = self.ranks.world, self.shard_degree
        shards = {(world.rank + local_rank) % degree for local_rank in range(world.local_size)}
        needed = None if whole or len(shards) == degree else partial(files_for_shards, shards, degree)
        fetch = partial(Checkpoint.fetch, folder, self.downloads / folder.place.rpartition("/")[2], needed)
        return self.ranks.each(fetch, only_if=world.local_rank == 0)[world.node]

    def newest_good(self, names: list[str]) -> Checkpoint:
        """Fetch the last of these checkpoints that is not damaged."""
        assert self.saved
        store, causes = self.saved.store, []
        for name in reversed(names):
            try:
                return self.fetch(store / name)
            except Damaged as cause:
                log.warning(f"Skipping the damaged checkpoint {store / name}: {cause}.")
                self.retention.damaged.add(name)
                causes.append(f"{name}: {cause}")
        raise Damaged(f"Every checkpoint tried in {store} is damaged ({'; '.join(causes)})")

    def restore(
        self, state: State, logger: Logger, checkpoint: Checkpoint, is_own: bool = True, forget: Collection[str] = ()
    ) -> None:
        """Load a checkpoint, except the state of the callbacks that `forget` names.

        It works in mid-run too, between two calls of `Trainer.fit`, the second of which continues from the checkpoint.
        """
        self.wait()
        frozen = load_state(state, logger, checkpoint.path, set(forget))
        if is_own:
            self.newest = self._completed = checkpoint.record
            self._frozen = fingerprints(state.model, frozen if self.can_share_with(checkpoint) else [])
            self._is_pruned = False

    def can_share_with(self, checkpoint: Checkpoint) -> bool:
        """Whether its shared files are in this run's shared folder. Those of a linked or copied one may not be."""
        return bool(self.saved and checkpoint.shared and checkpoint.shared.place == (self.saved.store / SHARED).place)

    def save(
        self, state: State, record: Record, attach: Callable[[Path], list[str]], diverged: Exception | None = None
    ) -> Future[Record]:
        """Copy the state to host memory. The future ends when the checkpoint is complete in its store.

        On rank 0, `attach` adds further files to the checkpoint's folder, and returns their names. A name below
        `shared/` is stored for later checkpoints too, and those give the name again without the file.
        With `diverged`, weights that are not finite are not saved, and the future fails with that error.
        """
        assert self.saved
        uploader = self._get_uploader()
        uploader.wait_for_memory()
        folder = (self.uploads if self.saved.store.is_remote else self.attempt.staging) / record.name
        frozen = fingerprints(state.model, frozen_weights(state.model))
        is_stored = bool(frozen) and not self.ranks.any(frozen != self._frozen)[0]
        snapshots = {"": Snapshot.of_state(state, without=frozen)}
        if frozen and not is_stored:
            shared = self.ranks.first(partial(new_shared_folder, record.step))
            snapshots[f"{shared}/frozen/"] = Snapshot.of_weights(state, frozen)
        names = []
        if self.ranks.world.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            names = attach(folder)
        earlier = {name for name in names if name.startswith(f"{SHARED}/") and not (folder / name).exists()}

        parameters = {plain_name(name) for name, _ in state.model.named_parameters()}

        def check(ranks: Ranks) -> None:
            if diverged and ranks.any(not all(each.are_finite(parameters) for each in snapshots.values()))[0]:
                raise diverged

        def write(group: Any) -> list[str]:
            return [place + name for place, each in snapshots.items() for name in each.write(folder / place, group)]

        def inherit() -> Files:
            shared = self._completed.shared.items() if self._completed else ()
            return {n: file for n, file in shared if (f"{SHARED}/{n}" in earlier if is_history(n) else is_stored)}

        self._saving = future = uploader.upload(
            record, folder, [name for name in names if name not in earlier], write, inherit, check
        )
        self.newest, self._frozen, self._is_pruned = record, frozen, False
        self.retention.damaged.discard(record.name)
        return future

    def prune(self, keep_previous: bool = False) -> None:
        """Apply retention to the checkpoints before the newest, once that is complete.

        Call it when the newest weights have given a finite loss. Until then, `keep_previous` leaves one to go back to.
        """
        if self.saved and self.newest and not self._is_pruned:
            keep = self.retention.keep
            retention = replace(self.retention, keep=2 if keep_previous and keep == 1 else keep)
            self._pruning = self._get_uploader().afterwards(partial(self._apply_retention, retention, self.newest))
            self._is_pruned = True

    def discard(self, names: list[str]) -> None:
        """Remove checkpoints because the user has asked for it, the newest first."""
        for name in reversed(names):
            assert self.saved
            log.warning(f"Removing the checkpoint {self.saved.store / name}, as asked.")
        self._remove(names)

    def discard_after(self, name: str) -> None:
        """Remove the checkpoints of the steps that a rewind undoes."""
        self._remove([later for later in self.complete() if age_order(later) > age_order(name)])

    def _remove(self, names: list[str]) -> None:
        self.wait()
        for name in reversed(names):
            assert self.saved
            self.ranks.first(self.attempt.check)
            self.ranks.first(partial(self.saved.remove, name))
        self._inventory = None

    def check(self) -> None:
        """Raise the error of any upload that has failed, or `Superseded`."""
        if self.ranks.world.rank == 0:
            self.attempt.poll()
        if self.uploader:
            self.uploader.check()

    def wait(self) -> None:
        """Wait until every checkpoint is complete, and retention has been applied."""
        if self.uploader:
            self.uploader.wait()

    def wait_and_forget(self, harmless: type[Exception]) -> None:
        """Like `wait`, but a save that has failed with a `harmless` error is forgotten, so later ones can succeed."""
        try:
            self.wait()
        except harmless:
            assert self.uploader
            self.uploader.close()
            self.uploader = None

    def let_last_save_end(self) -> None:
        """A checkpoint that is on its way when the run fails is good. Unlike `wait`, one rank may call this.

        Retention may end too, so that the folder no longer changes when the caller sees the failure.
        """
        if self._saving and not self._saving.done():
            log.info("Waiting for the last checkpoint to be complete.")
            futures.wait([self._saving], _LAST_SAVE_SECONDS)
        if self._pruning:
            futures.wait([self._pruning], _LAST_PRUNE_SECONDS)

    def clear_scratch(self) -> None:
        clear = partial(shutil.rmtree, self.downloads.parent, ignore_errors=True)
        self.ranks.each(clear, only_if=self.ranks.world.local_rank == 0)

    def close(self) -> None:
        if self.uploader:
            self.uploader.close()
        if self.saved and not self.saved.store.is_remote and self.ranks.world.rank == 0:
            shutil.rmtree(self.attempt.staging, ignore_errors=True)

    def _get_uploader(self) -> Uploader:
        if self.uploader is None:
            assert self.saved
            own_ranks = Ranks(self.ranks.world, self.ranks.timeout)
            self.uploader = Uploader(
                CheckpointStore(self.attempt.store), own_ranks, self._record_completed, self.attempt
            )
        return self.uploader

    def _record_completed(self, record: Record) -> None:
        self._completed = record
        if self._inventory:
            self._inventory.add(record)
        self.on_complete(record)

    def _apply_retention(self, retention: Retention, newest: Record) -> None:
        assert self.uploader
        self._inventory = self._inventory or Inventory(self.uploader.checkpoints, self.attempt.check)
        retention.apply(self.uploader.checkpoints, self._completed or newest, self._inventory)
