"""What a save waits for, stores and requests."""

import json
import shutil
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from composer_lm.checkpoints.snapshot import _on_host
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.distributed.signals import Preempted
from composer_lm.models.loading.trained import load_model
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests import bases, runs
from tests.composer_lm.checkpoints.meddling import PLANS, RUN, contents, crash, interrupted, names, preempt

LORA = ["model.peft_config={peft_type: LORA, r: 2}", "callbacks.meddler={}", "max_duration=20ba"]


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(shards, undisturbed, monkeypatch):
    may_write, save = threading.Event(), torch.save

    def save_late(*arguments):
        assert may_write.wait(60)
        save(*arguments)

    monkeypatch.setattr(torch, "save", save_late)
    PLANS["batch_end", 9] = lambda state: threading.Timer(0.3, may_write.set).start()
    interrupted(shards, "batch_start", 9, crash)  # which waits for the checkpoint that is on its way
    assert runs.train(shards, "run", *RUN)["resumed_from"] == [5]
    runs.assert_same_run("run", undisturbed)


def test_a_run_that_fails_has_stopped_removing_old_checkpoints(shards, monkeypatch):
    remove = CheckpointStore.remove

    def remove_late(*arguments):
        time.sleep(1)
        remove(*arguments)

    monkeypatch.setattr(CheckpointStore, "remove", remove_late)
    interrupted(shards, "batch_start", 16, crash)
    assert names() == ["ba10", "ba15"]


@pytest.fixture(scope="module")
def adapted(base, shards, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("adapted")
    bases.adapt(base("llama"), shards, run_dir, *LORA)
    return run_dir


def frozen_files(folder):
    return [name for name in Store(str(folder)).files() if "/frozen/" in name]


def test_frozen_weights_are_stored_once_a_run_whatever_the_restarts(base, shards, adapted, s3):
    PLANS["batch_start", 6] = preempt
    with pytest.raises(Preempted):
        bases.adapt(base("llama"), shards, "run", *LORA, f"save_folder={s3}")
    (first,) = frozen_files(s3)
    shutil.rmtree("run")
    bases.adapt(base("llama"), shards, "run", *LORA, f"save_folder={s3}")
    assert frozen_files(s3) == [first] and names(s3) == ["ba15", "ba20"]
    runs.assert_same_run("run", adapted)
    saved = torch.load(adapted / "checkpoints/ba20/state.pt", weights_only=False)["state"]["model"]
    assert saved and all("lora" in name for name in saved)


def test_a_frozen_weight_that_something_changes_is_stored_again(base, shards):
    PLANS["batch_end", 7] = lambda state: next(p for p in state.model.parameters() if not p.requires_grad).data.neg_()
    bases.adapt(base("llama"), shards, "run", *LORA, "max_duration=10ba")
    before, after = runs.weights("run", "5"), runs.weights("run", "10")
    assert sum(torch.equal(before[name], -after[name]) for name in before) == 1
    assert len(frozen_files("run")) == 2
    bases.adapt(base("llama"), shards, "run", *LORA, "max_duration=15ba", "save_best.keep=0")
    assert [name.split("-")[0] for name in frozen_files("run")] == ["checkpoints/shared/ba10"]


def test_a_checkpoint_copied_without_its_frozen_weights_says_what_it_lacks(adapted):
    shutil.copytree(adapted / "checkpoints/ba20", "copy/ba20")
    with pytest.raises(InputError, match="frozen weights and must be copied with it"):
        load_model("copy/ba20")
    shutil.copytree(adapted / "checkpoints/shared", "copy/shared")
    assert load_model("copy/ba20").record.step == 20


def test_a_run_that_resumes_from_a_checkpoint_with_its_shared_files_inside_stores_them_anew(base, shards, adapted):
    shutil.copytree(adapted / "checkpoints/ba15", "run/checkpoints/ba15")
    shutil.copytree(adapted / "checkpoints/shared", "run/checkpoints/ba15/shared")
    bases.adapt(base("llama"), shards, "run", *LORA, "save_num_checkpoints_to_keep=1")
    shutil.rmtree("run/checkpoints/ba15", ignore_errors=True)
    runs.assert_same_run("run", adapted)


def test_tensors_that_wrap_others_are_each_saved():
    pairs = [TwoTensor(torch.full([2], value), torch.full([2], value)) for value in (1.0, 2.0)]
    copies = _on_host({"pairs": pairs}, is_sharded=False)["pairs"]
    assert [copy.a.tolist() for copy in copies] == [[1, 1], [2, 2]]


@pytest.fixture
def long_history(monkeypatch):
    """A run's history then has several parts."""
    for module in ("checkpoints.history", "training.saving"):
        monkeypatch.setattr(f"composer_lm.{module}.PART_BYTES", 1500)


@pytest.mark.usefixtures("long_history")
def test_a_long_history_is_stored_once_and_comes_back_whole(shards, undisturbed, s3):
    settings = [f"save_folder={s3}", "save_interval=2ba"]
    for step in (9, 14):
        interrupted(shards, "batch_start", step, crash, *settings)
        shutil.rmtree("run")
    runs.train(shards, "run", *RUN, *settings)
    runs.assert_same_run("run", undisturbed)
    stored, whole = contents(s3), Path("run/metrics.jsonl").read_bytes()
    parts = [stored[f"shared/{name}"] for name in json.loads(stored["ba20/record.json"])["shared"]]
    assert len(parts) == sum(name.startswith("shared/") for name in stored) > 1
    assert b"".join(parts) + stored.get("ba20/metrics.rest.jsonl", b"") == whole == stored["metrics.jsonl"]
    runs.train(shards, "fork", *RUN, f"load_path={s3}/ba18")
    runs.assert_same_run("fork", undisturbed)


@pytest.mark.usefixtures("long_history")
def test_an_attempt_replaces_the_stores_copy_of_a_long_history_however_little_it_adds(shards, s3):
    settings = [f"save_folder={s3}", "eval_interval=null"]
    interrupted(shards, "batch_end", 17, preempt, *settings)
    interrupted(shards, "batch_end", 18, preempt, *settings)
    assert contents(s3)["metrics.jsonl"] == Path("run/metrics.jsonl").read_bytes()


@pytest.mark.usefixtures("long_history")
def test_a_lost_part_of_the_history_costs_only_its_own_rows(shards, undisturbed, caplog):
    interrupted(shards, "batch_start", 16, crash)
    min(Path("run/checkpoints/shared").glob("*/metrics.jsonl"), key=lambda path: path.stat().st_mtime_ns).unlink()
    shutil.copytree("run", "empty", ignore=lambda folder, _: ["metrics.jsonl"] * (folder == "run"))
    runs.train(shards, "run", *RUN)  # the run folder still has them
    runs.assert_same_run("run", undisturbed)
    assert "lacks those steps" not in caplog.text
    runs.train(shards, "empty", *RUN)
    assert "lacks those steps" in caplog.text
    rows = runs.results("empty")
    assert 0 < len(rows) < 20 and rows == runs.results(undisturbed)[-len(rows) :]


def test_a_long_history_is_not_copied_to_the_store_at_each_save(shards, s3, proxy, monkeypatch):
    def lengthen(state):
        with open("run/metrics.jsonl", "a") as file:
            file.write(f'{{"step": 1{" " * 500}}}\n' * 4400)

    uploads = Counter()
    proxy.rule = lambda method, path: uploads.update([path.removeprefix(f"/{s3[5:]}/")] * (method == "PUT"))
    PLANS["batch_end", 1] = lengthen
    runs.train(shards, "run", *RUN, f"save_folder={s3}", "save_interval=2ba", "max_duration=10ba")
    assert uploads["metrics.jsonl"] == 2  # once it had grown, and at the end
    assert uploads["summary.json"] > 5
    assert Store(s3).files()["ba10/metrics.rest.jsonl"] < 5000


def test_the_requests_of_a_save_do_not_grow_with_the_milestones(shards, s3, proxy):
    counts = []
    for milestones in (3, 30):
        store, requests = Store(f"{s3}/{milestones}"), []
        settings = [f"save_folder={store}", "save_milestone_interval=1ba", "save_interval=40ba", "eval_loader=null"]
        runs.train(shards, f"run{milestones}", *settings[:1], *settings[2:], "max_duration=40ba")
        record = CheckpointStore(store).record("ba40")
        for step in range(1, milestones + 1):
            CheckpointStore(store).publish(replace(record, step=step, milestone=True))
        proxy.rule = lambda method, path, requests=requests: requests.append(path)
        runs.train(shards, f"run{milestones}", *settings, "max_duration=42ba")
        proxy.heal()
        counts.append(len(requests))
        assert len(names(store.url)) == milestones + 3
    assert counts[1] <= counts[0] + 2  # the look for a newer attempt goes by the clock
