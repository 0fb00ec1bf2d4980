"""Debugging aids: a short trial of every stage, deterministic kernels, and a debugger."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from composer_lm.checkpoints.attempt import OWNER
from composer_lm.distributed.world import World
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError, import_extra
from data_tools.common.ownership import not_ours
from data_tools.common.storage import Store

log = logging.getLogger(__name__)


@contextmanager
def as_trial_if_asked(recipe: Recipe, world: World) -> Iterator[Recipe]:
    """A `fast_dev_run` works beside the real run's folders, and removes its own."""
    if not recipe.fast_dev_run:
        yield recipe
        return
    named = {"run_dir": recipe.run_dir, "save_folder": recipe.save_folder, "export_folder": recipe.export_folder}
    for key in ("save_folder", "export_folder"):
        if (place := named[key]) and Store(place).is_in(Store(recipe.run_dir)):
            named[key] = f"{recipe.run_dir.rstrip('/')}.fast_dev_run/{key}"
    places = {key: f"{place.rstrip('/')}.fast_dev_run" for key, place in named.items() if place}
    afresh = {"loggers": {}, "autoresume": False, "save_overwrite": True, "resume_from": None}
    for store in map(Store, places.values() if world.rank == 0 else ()):
        files = store.files()
        if files and not any(name.startswith((".lock", OWNER, ".composer-lm")) for name in files):  # a killed trial's
            raise not_ours(store / next(iter(files)), "leave fast_dev_run out.")
    try:
        yield recipe.model_copy(update=places | afresh)
    finally:
        for place in places.values() if world.rank == 0 else ():
            Store(place).remove_folder()


@contextmanager
def determinism(is_asked: bool) -> Iterator[None]:
    import torch

    before = torch.are_deterministic_algorithms_enabled()
    if is_asked:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with fixed buffers
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if is_asked:
            torch.use_deterministic_algorithms(before)


def wait_for_debugger(port: int) -> None:
    """Listen on loopback only, since whoever attaches can run any code. From elsewhere, use an SSH tunnel."""
    debugpy = import_extra("debugpy", "debug", "debugger_port")
    try:
        debugpy.listen(("127.0.0.1", port))
    except RuntimeError as error:
        raise InputError(f"Cannot wait for a debugger on port {port}: {error}. Choose another debugger_port.") from None
    log.info(f"Waiting for a debugger on 127.0.0.1:{port}.")
    debugpy.wait_for_client()
