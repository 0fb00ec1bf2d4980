"""Which checkpoints and shared files a run keeps. A save costs the same few requests however many there are."""

from collections.abc import Callable
from dataclasses import dataclass

from composer_lm.checkpoints.record import SHARED, Damaged, Record
from composer_lm.checkpoints.store import CheckpointStore, age_order, is_checkpoint_file, step_of
from data_tools.common.old_names import renamed_arguments


class Inventory:
    """What a store holds. Its one writer lists it once, reads a record at most once, and keeps this up to date."""

    def __init__(self, checkpoints: CheckpointStore, before_removal: Callable[[], None] = lambda: None) -> None:
        self.checkpoints, self.before_removal = checkpoints, before_removal
        files = checkpoints.store.files()
        self.folders = checkpoints.folders(files)
        ours = (file.partition("/") for file in filter(is_checkpoint_file, files))
        self.shared = {name for folder, _, name in ours if folder == SHARED}
        self._records: dict[str, Record | None] = {}

    def add(self, record: Record) -> None:
        self.folders[record.name], self._records[record.name] = True, record
        self.shared.update(record.shared)

    def record(self, name: str) -> Record | None:
        """A checkpoint's record, or None if that is damaged or gone."""
        if name not in self._records:
            try:
                self._records[name] = self.checkpoints.record(name)
            except (Damaged, FileNotFoundError):
                self._records[name] = None
        return self._records[name]

    def remove(self, name: str, like: Record) -> None:
        self.before_removal()
        self.checkpoints.remove(name, like)
        del self.folders[name]
        self._records.pop(name, None)

    def remove_unused_shared(self, newest: Record) -> None:
        """A shared file is named by the step that stored it, so only checkpoints from there on can use it."""
        complete = sorted((name for name, is_complete in self.folders.items() if is_complete), key=age_order)

        def is_used(file: str) -> bool:
            records = (self.record(name) for name in complete if step_of(name) >= step_of(file))
            return any(record and file in record.shared for record in records)

        if unused := {file for file in self.shared - newest.shared.keys() if not is_used(file)}:
            self.before_removal()
            self.checkpoints.remove_files([f"{SHARED}/{file}" for file in unused])
            self.shared -= unused


@dataclass(frozen=True)
class Retention:
    keep: int  # how many of the newest; -1 for all. Milestones and the best are kept besides.
    damaged: set[str]  # these do not count among them
    is_milestone: Callable[[int], bool] | None = None  # by the current recipe, so those records need not be read
    rewind_steps: int | None = None  # how far back from the newest a rewind may have to go

    @renamed_arguments(shelf="checkpoints")
    def apply(self, checkpoints: CheckpointStore, newest: Record, inventory: Inventory | None = None) -> None:
        """Remove what is not to be kept among the checkpoints before `newest`, which must be known to be good."""
        inventory = inventory or Inventory(checkpoints)
        older = sorted((name for name in inventory.folders if age_order(name) < age_order(newest.name)), key=age_order)
        steps = {step_of(name): name for name in older if inventory.folders[name] and name not in self.damaged}
        steps.pop(newest.step, None)  # a step's later checkpoint replaces its earlier one
        newest_first = list(reversed(steps.values()))
        kept = set(newest_first if self.keep < 0 else newest_first[: self.keep - 1])
        for name in self._for_rewinds(newest_first, newest):
            record = inventory.record(name)  # a rewind would bring back its choice of the best
            kept |= {name, *(steps[step] for step in (record.best_steps if record else ()) if step in steps)}
        for name in older:
            is_good = steps.get(step_of(name)) == name
            if name not in kept and not (is_good and self._is_kept_for_good(name, newest, inventory)):
                inventory.remove(name, like=newest)
        inventory.remove_unused_shared(newest)

    def _for_rewinds(self, newest_first: list[str], newest: Record) -> list[str]:
        """The checkpoints within a rewind's reach, and the one before them."""
        if self.rewind_steps is None:
            return []
        return newest_first[: 1 + sum(step_of(name) > newest.step - self.rewind_steps for name in newest_first)]

    def _is_kept_for_good(self, name: str, newest: Record, inventory: Inventory) -> bool:
        if step_of(name) in newest.best_steps or (self.is_milestone and self.is_milestone(step_of(name))):
            return True
        record = inventory.record(name)
        return record is not None and record.milestone
