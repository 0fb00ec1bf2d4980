"""A request to stop does not wait for the step to end, nor for a shard."""

import itertools
import threading
from pathlib import Path

import pytest
import torch

from composer_lm.callbacks.preemption import Preemption
from composer_lm.distributed.signals import Preempted
from tests import runs
from tests.composer_lm.checkpoints.meddling import RUN, interrupted, names, preempt

IN_PARTS = [
    "device_train_microbatch_size=2",
    f"code_paths=[{Path(__file__).with_name('counting.py')}]",
    "callbacks.counting={}",
    "algorithms.ema.half_life=3ba",
]


def test_a_step_is_abandoned_between_microbatches_and_the_one_before_is_saved(shards, caplog):
    runs.train(shards, "undisturbed", *RUN, *IN_PARTS)
    # In mid-epoch, in an epoch's first step, in the first step after a resume, and right after a save.
    for step in (3, runs.STEPS_PER_EPOCH, runs.STEPS_PER_EPOCH, 10):
        interrupted(shards, "after_forward", step, preempt, *IN_PARTS)
        assert (runs.summary("run")["step"], names()[-1]) == (step, f"ba{step}")
        assert f"Abandoning step {step + 1}" in caplog.text
    runs.train(shards, "run", *RUN, *IN_PARTS)
    runs.assert_same_run("run", "undisturbed")


def test_a_step_in_which_a_component_has_changed_the_weights_is_finished(shards):
    @torch.no_grad()
    def shrink_and_preempt(state):
        next(state.model.parameters()).mul_(0.5)
        preempt(state)

    interrupted(shards, "batch_start", 2, shrink_and_preempt, *IN_PARTS)
    assert names() == ["ba3"]


@pytest.mark.parametrize(("split", "workers"), [("train", 1), ("train", 0), ("val", 0)])
def test_a_run_that_waits_for_a_shard_stops_and_saves(tmp_path, s3, proxy, monkeypatch, split, workers):
    shards, may_answer = runs.write_small_shards(tmp_path / "corpus", s3), threading.Event()
    settings = ["train_loader.dataset.shuffle=false", "train_loader.dataset.predownload=1", "max_duration=6ba"]
    settings += [f"{loader}.num_workers={workers}" for loader in ("train_loader", "eval_loader")]

    late = {"train": "train/shard.00002", "val": "val/shard"}[split]
    is_asked_for = threading.Event()

    def never_answer(method, path):
        if late in path:
            is_asked_for.set()
            may_answer.wait(60)

    def wait_and_preempt(self, arrives_soon, during_eval):
        may_stop = next(batches) >= 2  # a busy machine is late with the first ones too
        wait(self, lambda: arrives_soon() or (may_stop and is_asked_for.is_set() and preempt(None)), during_eval)

    batches = itertools.count()
    wait, proxy.rule = Preemption.wait_for_batch, never_answer
    with monkeypatch.context() as patches, pytest.raises(Preempted, match="and saved"):
        patches.setattr(Preemption, "wait_for_batch", wait_and_preempt)
        runs.train(shards, "run", *settings)
    assert names() == ["ba5-before-eval"] if split == "val" else names()[-1] in ("ba2", "ba3", "ba4")
    may_answer.set()
    runs.train(shards, "run", *settings)
    runs.train(shards, "undisturbed", *settings)
    runs.assert_same_run("run", "undisturbed")
