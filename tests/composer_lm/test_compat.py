"""The patches that no test of a whole run would miss."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_lm import compat
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.models.hf.hub import HubModel
from tests import runs


def test_loader_workers_end_with_their_run(shards, monkeypatch):
    from composer_lm.data.loader import BatchLoader

    loaders, build = [], BatchLoader.__init__  # held here, as a user's traceback or callback would hold them
    monkeypatch.setattr(BatchLoader, "__init__", lambda self, *a, **k: loaders.append(self) or build(self, *a, **k))
    before = set(multiprocessing.active_children())
    runs.train(shards, "run", "train_loader.num_workers=1", "max_duration=1ba")
    assert loaders and set(multiprocessing.active_children()) <= before


def test_a_run_does_not_wait_for_the_probe_of_the_processor(shards, monkeypatch):
    from composer.utils import collect_env

    monkeypatch.setattr(collect_env, "get_cpu_model", lambda: pytest.fail("py-cpuinfo was asked"))
    assert runs.train(shards, "run", "max_duration=1ba")["checkpoint"] == "ba1"


def test_weights_that_are_about_to_be_replaced_are_not_drawn(base):
    hub = HubModel(base("llama"))
    config, before = hub.config(), torch.get_rng_state()
    hub.new(AutoModelForCausalLM, config, is_initialised=False)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="lists Linux's shared memory")
def test_shards_map_no_named_shared_memory(shards):
    def mapped():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line}

    before = mapped()
    dataset = Shards(Mixture.of(Source.find(shards, None, "train")))
    assert dataset.get_item(0)["length"] == 32
    assert mapped() <= before


def test_composers_commit_is_looked_up_once(monkeypatch):
    from composer.utils import collect_env

    compat.remember_composers_commit()
    first = collect_env.get_composer_env_dict()["composer_commit_hash"]
    monkeypatch.delattr(collect_env.importlib_metadata, "files")
    assert collect_env.get_composer_env_dict()["composer_commit_hash"] == first
