"""Finds before training what would stop the export after it."""

import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from composer_lm.distributed.collectives import Ranks
from composer_lm.training.job import Job
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_LARGEST_TRIAL = 500_000_000  # parameters
_NUDGE = 0.02  # the deviation of the weights that stand in for zeros
_KNOWN_CODE = ("composer_lm.", "torch.", "transformers.", "peft.")


def check_export(job: Job, network: Any, ranks: Ranks, is_new: bool) -> None:
    """Refuse if the recipe has an `export_folder`, and otherwise warn."""
    if note := network.export_note(job.tokenizer):
        log.warning(note)
    obstacle = network.export_obstacle()
    if not obstacle and is_new and _calls_for_a_trial(job, network):
        obstacle = ranks.first(lambda: _failure_of_a_trial(network, job.tokenizer))
    if obstacle and job.recipe.export_folder:
        raise job.recipe.place("export_folder").error(f"this model cannot be exported. {obstacle} Or remove this key.")
    if obstacle:
        log.warning(f"This model will train, but it cannot be exported. {obstacle}")


def _calls_for_a_trial(job: Job, network: Any) -> bool:
    """Whether it has code of the user's, or an export is due, and a copy of it is cheap."""
    has_own_code = any(not type(module).__module__.startswith(_KNOWN_CODE) for module in network.modules())
    parameters = list(network.parameters())
    is_cheap = sum(p.numel() for p in parameters) <= _LARGEST_TRIAL and not any(p.is_meta for p in parameters)
    return is_cheap and bool(has_own_code or job.recipe.export_folder)


def _failure_of_a_trial(network: Any, tokenizer: Any) -> str | None:
    """Export a copy. Its all-zero weights are made random, as they would hide the layers before them."""
    from composer_lm.models.loading.exports import write_checked  # it imports transformers' models

    quiet = logging.getLogger(write_checked.__module__)
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            quiet.disabled = True
            trial = copy.deepcopy(network).float().eval()
            for parameter in (p for p in trial.parameters() if p.is_floating_point() and not p.any()):
                parameter.normal_(std=_NUDGE)
            write_checked(trial, copy.deepcopy(tokenizer), Path(folder))
        except InputError as error:
            return str(error)
        except Exception as error:  # from the user's `to_hf`, or from ours given their layers
            return f"A trial failed with {type(error).__name__}: {error}. Give the model a `to_hf` that works."
        finally:
            quiet.disabled = False
    return None
