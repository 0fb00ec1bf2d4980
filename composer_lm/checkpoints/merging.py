"""Averaging checkpoints one tensor at a time, into a checkpoint that has weights and no other state."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from composer_lm.checkpoints.record import FORMAT_VERSION, MERGED, RECIPE, Record, measure
from composer_lm.checkpoints.snapshot import FULL
from composer_lm.checkpoints.state_io import weight_readers
from composer_lm.checkpoints.store import Checkpoint
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_DESCRIBING = (RECIPE, "tokenizer/", "architecture/", "code_paths/")
_RELATED = 0.1  # the cosine of two models' matrices. It is near 0 if they began from different random weights


def merge(checkpoints: Sequence[Checkpoint], shares: Sequence[float], names: Sequence[str], folder: Path) -> Record:
    """Write the files into `folder`, and return their record. All but the weights is as in the first checkpoint."""
    models = [weight_readers(checkpoint.path) for checkpoint in checkpoints]
    for name, model in zip(names, models, strict=True):
        if odd := sorted(model.keys() ^ models[0].keys()):
            raise InputError(f"Only one of {names[0]} and {name} has the weight {odd[0]}. Merge models of one shape.")
    scratch, merged = folder / "tensors", {}
    scratch.mkdir()
    products = torch.zeros(len(models), 3, dtype=torch.float64)
    for number, key in enumerate(models[0]):
        mean = _mean(key, [model[key] for model in models], shares, names, products)
        # Backed by a file, so that the system need not keep it in memory.
        stored = torch.from_file(str(scratch / str(number)), shared=True, size=mean.numel(), dtype=mean.dtype)
        merged[key] = stored.view(mean.shape).copy_(mean)
    torch.save({"state": {"model": merged}}, folder / FULL)
    shutil.rmtree(scratch)
    for name, (dot, first, other) in zip(names, products.tolist(), strict=True):
        if dot < _RELATED * (first * other) ** 0.5:
            log.warning(
                f"{name} and {names[0]} seem to have begun from different random weights, so their mean will be a poor "
                "model. Merge the checkpoints of one run, or runs that continue from one model."
            )
    return _describe(checkpoints[0], dict(zip(names, shares, strict=True)), folder)


def _mean(
    key: str, readers: list[Callable[[], Tensor]], shares: Sequence[float], names: Sequence[str], products: Tensor
) -> Tensor:
    """One weight's mean. For the cosines, it adds to `products` the dot products of each matrix and the first."""
    first = readers[0]()
    total = None
    for number, read in enumerate(readers[1:], 1):
        if torch.equal(tensor := read(), first):
            continue
        if tensor.shape != first.shape or not first.is_floating_point():
            raise InputError(f"{key} differs between {names[0]} and {names[number]}, and cannot be averaged.")
        one, other = first.float(), tensor.float()
        total = (one.clone() if total is None else total).add_(other - one, alpha=shares[number])
        if first.ndim > 1:
            pairs = ((one, other), (one, one), (other, other))
            products[number] += torch.stack([a.flatten() @ b.flatten() for a, b in pairs])
    return first if total is None else total


def _describe(first: Checkpoint, shares: dict[str, float], folder: Path) -> Record:
    copied = [name for name in first.record.files if name.startswith(_DESCRIBING)]
    for name in copied:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(first.path / name, folder / name)
    (folder / MERGED).write_text(json.dumps({"format_version": 1, "shares": shares}, indent=2))
    files = {name: measure(folder / name) for name in (FULL, MERGED, *copied)}
    return replace(
        first.record, files=files, shared={}, best_steps=[], before_eval=False, format_version=FORMAT_VERSION
    )
