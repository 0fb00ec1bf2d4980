"""`merge`: the mean of several checkpoints' weights, as a model."""

import json
import logging
import math
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from composer_lm.checkpoints.locating import locate_all, open_checkpoint
from composer_lm.checkpoints.record import FILENAME, MERGED, Record
from composer_lm.checkpoints.store import Checkpoint
from composer_lm.models.loading.hf_format import is_hf_format
from composer_lm.models.pretrained import ARCHITECTURE
from composer_lm.recipe.changes import changes
from data_tools.common.errors import InputError
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

# Settings of a model, ours or Hugging Face's, that do not change what its weights mean.
_INCIDENTAL = re.compile(
    r"drop|init|isolate|implementation|^train$|name_or_path|smoothing|class_weights|version|dtype|token_id|use_cache"
    r"|architectures|has_own_embeddings|router_aux|router_logits"
)


def merge(
    models: Sequence[str], out: str, *, which: str | None = None, weights: Sequence[float] = (), overwrite: bool = False
) -> int:
    """Returns the number of checkpoints. `which` is best, last, a step or all, for each run among the `models`."""
    for model in filter(is_hf_format, models):
        raise InputError(f"{model} is not the folder of a run or a checkpoint, and only those are merged.")
    locations = [location for model in models for location in locate_all(model)] if which == "all" else list(models)
    shares, destination = _shares(weights, len(locations)), Store(out)
    _check_destination(destination, models, overwrite)
    with ExitStack() as stack:
        checkpoints = [
            stack.enter_context(open_checkpoint(each, None if which == "all" else which)) for each in locations
        ]
        names = [
            without_secrets(
                name if name.rstrip("/").endswith(each.record.name) else f"{name} at step {each.record.step}"
            )
            for name, each in zip(locations, checkpoints, strict=True)
        ]
        _check_alike(checkpoints, names)

        from composer_lm.checkpoints import merging

        beside = None if destination.is_remote else destination.path.absolute().parent
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".merging-", dir=beside)))
        _put(merging.merge(checkpoints, shares, names, staging), staging, destination)
    return len(checkpoints)


def _shares(weights: Sequence[float], count: int) -> list[float]:
    if count < 2:
        raise InputError("There is only one checkpoint, so nothing to merge. Name more, or a run with --which all.")
    if weights and (len(weights) != count or not all(0 <= w < math.inf for w in weights) or not sum(weights)):
        raise InputError(f"--weights needs a number for each of the {count} checkpoints: none negative, and not all 0.")
    return [weight / sum(weights) for weight in weights] or [1 / count] * count


def _check_destination(folder: Store, models: Sequence[str], overwrite: bool) -> None:
    files = folder.files()
    if any(Store(model).is_in(folder) or Store(model).place == folder.place for model in models):
        raise InputError(f"--out {folder} holds a model that is being merged. Choose another folder.")
    if files and MERGED not in files:
        raise InputError(f"--out {folder} holds other files. Choose an empty folder.")
    if FILENAME in files and not overwrite:
        raise InputError(f"--out {folder} holds a merged model. Choose another folder, or pass --overwrite.")
    folder.check_writable()


def _check_alike(checkpoints: list[Checkpoint], names: list[str]) -> None:
    first, *models = map(_description, checkpoints)
    if len(set(names)) < len(names):
        raise InputError("A checkpoint is named twice. Name it once, and give it more with --weights.")
    for name, checkpoint, model in zip(names[1:], checkpoints[1:], models, strict=True):
        if checkpoint.record.tokenizer != checkpoints[0].record.tokenizer:
            raise InputError(f"{names[0]} and {name} have different tokenizers, so their weights cannot be merged.")
        for change in changes(first, model):
            if not _INCIDENTAL.search(change.key) and (change.old or change.new):
                raise InputError(f"{names[0]} and {name} are different models (model.{change}). Name one kind.")
    if first.get("peft_config") or first.get("pretrained_lora_id_or_path"):
        log.warning("Each of an adapter's two factors is averaged. That is near their product's mean only in one run.")


def _description(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.path / ARCHITECTURE / "config.json"
    return checkpoint.read_recipe()["model"] | {"config": json.loads(config.read_bytes()) if config.exists() else None}


def _put(record: Record, staging: Path, folder: Store) -> None:
    """The first file marks the folder as a merge's, and the last makes it a model."""
    earlier = Record.decode((folder / FILENAME).read()).files if FILENAME in folder.files() else {}
    (folder / FILENAME).remove()
    for name in earlier.keys() - record.files.keys():
        (folder / name).remove()
    for name in sorted(record.files, key=lambda name: name != MERGED):
        (folder / name).patient().upload(staging / name)
    (folder / FILENAME).write(record.encode())
