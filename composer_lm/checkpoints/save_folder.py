"""Whether a run may use its `save_folder`: it must be no other run's, and hold nothing that the run would destroy."""

import os
from pathlib import Path

from composer_lm.checkpoints.attempt import OWNER, check_run_name
from composer_lm.checkpoints.run_folder import FILES, RunFolder, released_files
from composer_lm.checkpoints.store import has_checkpoint, is_checkpoint_file
from data_tools.common.ownership import OwnFiles, not_ours
from data_tools.common.storage import Store, is_url

_ELSEWHERE = "choose another save_folder."


def check_save_folder(store: Store, run: RunFolder, run_name: str, may_rename: bool) -> None:
    files = store.files()
    if not may_rename:
        check_run_name(store, run_name)
    if store.is_remote:  # the run's own files are copied there
        OwnFiles(store, lambda: released_files(store)).check(FILES, _ELSEWHERE)
    if OWNER not in files and (name := next(filter(is_checkpoint_file, files), None)):
        saved_to = run.checkpoints()  # a run of the first release may have been killed in its first save
        if not (has_checkpoint(store) or (saved_to and saved_to.place == store.place)):
            raise not_ours(store / name, _ELSEWHERE)
    store.check_writable()


def may_be_the_same(store: Store, saved_as: str) -> bool:
    """Whether a saved recipe's `save_folder` may name this place. The folder that it was relative to is not known."""
    if Store(saved_as).place == store.place:
        return True
    if store.is_remote or is_url(saved_as) or Store(saved_as).path.is_absolute():
        return False
    ending = tuple(part for part in Path(os.path.normpath(saved_as)).parts if part != "..")
    return any(
        path.parts[len(path.parts) - len(ending) :] == ending for path in (store.path.absolute(), Path(store.place))
    )
