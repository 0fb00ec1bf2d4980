"""Builds `hf_causal_lm` on any base: a Hugging Face model by name, folder or URL, or one of our own runs."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from composer_lm.models.hf import build as hf_build
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.hf.hub import HubModel
from composer_lm.models.hf.network import HFNetwork
from composer_lm.models.loading.exports import write_checked
from composer_lm.models.loading.hf_format import is_hf_format, on_disk
from composer_lm.models.loading.trained import load_model
from composer_lm.models.pretrained import Origin
from data_tools.common.errors import InputError

restore = hf_build.restore


def build(options: HFCausalConfig) -> HFNetwork:
    with in_hf_format(hf_build.hub_of(options)) as hub:
        return hf_build.build(options, hub)


def start(options: HFCausalConfig, origin: Origin) -> HFNetwork:
    with in_hf_format(hf_build.hub_of(options)) as hub:
        return hf_build.start(options, origin, hub)


@contextmanager
def in_hf_format(hub: HubModel) -> Iterator[HubModel]:
    """The same model where transformers can read it. A run is exported to a folder that lasts for the context."""
    if hub.is_model_type or is_hf_format(hub.name):
        with on_disk(hub.name) as folder:
            yield replace(hub, folder=folder)
        return
    if hub.revision:
        raise InputError(f"{hub.name} is a run, which has no revisions. Remove `revision`, or name a checkpoint.")
    with tempfile.TemporaryDirectory(prefix="composer-lm-base-") as folder:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            _export(hub, Path(folder))
        yield replace(hub, folder=folder)


def _export(hub: HubModel, folder: Path) -> None:
    trained = load_model(hub.name, trust_remote_code=hub.trust_remote_code)
    if trained.labels:
        raise InputError(f"{hub.name} is a classifier, which writes no text. Name a causal model.")
    try:
        write_checked(trained.network, trained.tokenizer, folder)
    except InputError as error:
        raise InputError(f"{hub.name} cannot be a base: {error} Or continue it as it is, with load_path.") from None
    trained.tokenizer.save_pretrained(folder)
