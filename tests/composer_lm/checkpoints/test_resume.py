"""Resuming in one process. tests/faults/ does it with real processes and real signals."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from composer_lm.callbacks.divergence import Diverged
from composer_lm.checkpoints.record import measure
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.cli import main
from composer_lm.distributed.signals import Preempted
from composer_lm.models.loading.trained import load_model
from data_tools.common.errors import Failure, InputError
from data_tools.common.storage import Store
from tests import loopback, runs
from tests.composer_lm.checkpoints.meddling import PLANS, RUN, crash, interrupted, names, preempt


@pytest.mark.parametrize(
    ("stops", "resumed_from"),
    [
        ([("batch_start", 2, preempt)], [3]),
        ([("batch_start", runs.STEPS_PER_EPOCH - 1, preempt)], [7]),
        ([("batch_start", 7, preempt), ("batch_start", 11, preempt)], [8, 12]),
        ([("eval_start", 10, preempt)], [10]),
        ([("eval_start", 20, preempt), ("eval_start", 20, preempt)], [20, 20]),
        ([("after_backward", 2, crash)], []),
        ([("after_backward", 8, crash), ("eval_end", 10, crash), ("batch_end", 17, crash)], [5, 5, 15]),
    ],
    ids=["mid-epoch", "epoch-end", "twice-in-an-epoch", "in-eval", "in-last-eval", "before-any-save", "three-crashes"],
)
def test_an_interrupted_run_ends_bit_identical(shards, undisturbed, stops, resumed_from):
    for event, step, action in stops:
        interrupted(shards, event, step, action)
        assert runs.summary("run")["status"] == ("preempted" if action is preempt else "failed")
    summary = runs.train(shards, "run", *RUN)
    runs.assert_same_run("run", undisturbed)
    assert (summary["status"], summary["resumed_from"]) == ("finished", resumed_from)
    assert summary["best"] == runs.summary(undisturbed)["best"]
    assert names() == ["ba15", "ba20"]


@pytest.mark.parametrize(
    "override",
    [
        "algorithms.ema.half_life=3ba",
        "algorithms.swa.swa_start=2ba",
        "algorithms.seq_length_warmup.duration=0.9",
        "optimizer={name: sgd, lr: 0.1}",
        "optimizer={name: decoupled_adamw, lr: 0.01}",
        "optimizer={name: decoupled_sgdw, lr: 0.1, momentum: 0.9}",
        "train_loader.drop_last=false",
        "callbacks.early_stopping={patience: 2, min_delta: 9}",
    ],
)
def test_components_resume_exactly(shards, override):
    expected = runs.train(shards, "undisturbed", *RUN, override)
    interrupted(shards, "eval_start", 10, preempt, override)
    assert runs.train(shards, "run", *RUN, override)["status"] == expected["status"]
    runs.assert_same_run("run", "undisturbed")


def test_an_empty_machine_goes_on_from_the_store(shards, undisturbed, s3):
    for step in (6, 12):
        interrupted(shards, "batch_start", step, preempt, f"save_folder={s3}")
        shutil.rmtree("run")
    assert runs.train(shards, "run", *RUN, f"save_folder={s3}")["resumed_from"] == [7, 13]
    runs.assert_same_run("run", undisturbed)
    assert names(s3) == ["ba15", "ba20"]


def test_the_wall_clock_saves_and_stops(shards, undisturbed):
    with pytest.raises(Preempted, match="step 1, and saved"):
        runs.train(shards, "run", *RUN, "max_wall_time=0.001s")
    runs.train(shards, "run", *RUN, "save_interval=0.0001s", "save_num_checkpoints_to_keep=3")
    runs.assert_same_run("run", undisturbed)
    assert names() == ["ba18", "ba19", "ba20"]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


@pytest.mark.parametrize(
    ("harm", "file"), [(truncate, "state.pt"), (zero, "state.pt"), (Path.unlink, "state.pt"), (truncate, "record.json")]
)
def test_a_damaged_checkpoint_is_named_and_skipped(shards, undisturbed, caplog, harm, file):
    interrupted(shards, "batch_start", 17, preempt)
    harm(Path("run/checkpoints/ba18", file))
    assert runs.train(shards, "run", *RUN)["resumed_from"] == [15]
    assert "Skipping the damaged checkpoint run/checkpoints/ba18" in caplog.text
    runs.assert_same_run("run", undisturbed)
    assert names() == ["ba15", "ba20"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: zero(folder / "state.pt"), "Every checkpoint .* is damaged"),
        (shutil.rmtree, "holds no checkpoint"),
    ],
)
def test_a_run_never_starts_again_silently(shards, harm, message):
    interrupted(shards, "batch_start", 11, crash)
    before = runs.rows("run")
    for name in names():
        harm(Path("run/checkpoints", name))
    with pytest.raises(InputError, match=message):
        runs.train(shards, "run", *RUN)
    assert runs.rows("run") == before


def test_starting_over_must_be_asked_for(shards):
    runs.train(shards, "run")
    with pytest.raises(InputError, match="holds a run"):
        runs.train(shards, "run", "autoresume=false")
    runs.train(shards, "run", "autoresume=false", "save_overwrite=true", "max_duration=3ba", "model.d_model=16")
    assert names() == ["ba3"] and len(runs.rows("run")) == 3


def test_milestones_and_the_best_outlive_retention(shards):
    settings = ["save_num_checkpoints_to_keep=1", "save_milestone_interval=8ba", "save_best={mode: max}"]
    interrupted(shards, "batch_start", 12, crash, *settings)
    assert runs.train(shards, "run", *RUN, *settings)["best"]["step"] == 5
    assert names() == ["ba5", "ba8", "ba16", "ba20"]
    assert load_model("run").record.step == 5


@pytest.mark.parametrize("poison", [float("nan"), 3e38], ids=["weights", "next-loss"])
def test_divergence_does_not_displace_a_good_checkpoint(shards, poison):
    PLANS["batch_end", 10] = lambda state: state.model.network.head.weight.data.fill_(poison)
    with pytest.raises(Diverged):
        runs.train(shards, "run", *RUN, "save_num_checkpoints_to_keep=1", "eval_loader=null")
    assert "ba5" in names() and runs.summary("run")["status"] == "failed"


def test_a_full_disk_leaves_the_older_checkpoints_whole(shards, undisturbed, monkeypatch):
    def save_half(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupted(shards, "batch_start", 7, crash)
    with monkeypatch.context() as disk, pytest.raises(Failure, match=r"No space left on device\. The older"):
        disk.setattr(torch, "save", save_half)
        runs.train(shards, "run", *RUN)
    assert names() == ["ba5"]
    runs.train(shards, "run", *RUN)
    runs.assert_same_run("run", undisturbed)


def test_a_finished_run_says_so_and_stays_as_it_is(shards, finished, capsys):
    shutil.copytree(finished, "run")
    assert main(["train", runs.GPT, *runs.tiny(shards, "run")]) == 0
    assert "already finished" in capsys.readouterr().err
    assert (runs.summary("run"), runs.rows("run")) == (runs.summary(finished), runs.rows(finished))


def test_harmless_changes_are_applied_and_announced(shards, caplog):
    runs.train(shards, "run", "scheduler.name=constant", "algorithms.ema={}")
    changes = ["optimizer.lr=0", "max_duration=12ba", "callbacks.lr_monitor={}", "device_train_microbatch_size=2"]
    runs.train(shards, "run", "scheduler.name=constant", *changes)
    assert runs.series("run", "lr") == [2e-3] * 10 + [0.0] * 2
    assert "optimizer.lr: 0.002 -> 0" in caplog.text and "max_duration: 10ba -> 12ba" in caplog.text
    live = torch.load("run/checkpoints/ba10/state.pt", weights_only=False)["state"]["model"]
    torch.testing.assert_close(runs.weights("run"), live, rtol=0, atol=0)  # no rate, and no stale average


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("model.n_layers=3", "model.n_layers: 2 -> 3"),
        ("train_loader.dataset.shuffle=false", "shuffle: True -> False"),
        ("train_loader.dataset.shuffle_block_size=16", "shuffle_block_size: 262144 -> 16"),
        ("global_train_batch_size=4", "global_train_batch_size: 8 -> 4"),
        ("optimizer={name: sgd, lr: 1}", "optimizer.name: adamw -> sgd"),
        ("max_duration=9ba", "but 10 are done"),
        ({"start": 5}, "the training data"),
        ({"tokenizer": "chars"}, "the tokenizer"),
    ],
)
def test_other_changes_are_refused_with_the_way_to_a_new_run(shards, finished, tmp_path, override, difference):
    shutil.copytree(finished, "run")
    if isinstance(override, dict):
        override = f"variables.data_local={runs.write_corpus(tmp_path / 'other', **override)}"
    with pytest.raises(InputError, match=rf"(?s){difference}.*load_path=run/checkpoints/ba10 load_weights_only=true"):
        runs.train(shards, "run", override)
    assert Path("run/recipe.yaml").read_text() == (finished / "recipe.yaml").read_text()


def test_moved_data_is_the_same_data(shards, undisturbed):
    interrupted(shards, "batch_start", 6, preempt)
    runs.train(shutil.copytree(shards, "moved"), "run", *RUN)
    runs.assert_same_run("run", undisturbed)


def test_load_path_takes_the_weights_or_the_whole_state(shards, finished):
    source = [f"load_path={finished}", "load_which=5"]
    runs.train(shards, "weights", *source, "load_weights_only=true", "optimizer.lr=0", "max_duration=1ba", "seed=1")
    torch.testing.assert_close(runs.weights("weights"), runs.weights(finished, "5"), rtol=0, atol=0)
    runs.train(shards, "state", *source)
    runs.assert_same_run("state", finished)
    with pytest.raises(InputError, match="of another model"):
        runs.train(shards, "other", *source, "load_weights_only=true", "model.n_layers=3")


def test_two_live_runs_in_one_folder_are_refused(shards):
    attempts = []
    command = [sys.executable, runs.TRAIN, runs.GPT, *runs.tiny(shards, "run")]
    PLANS["batch_start", 1] = lambda state: attempts.append(subprocess.run(command, capture_output=True, text=True))
    assert runs.train(shards, "run", *RUN)["status"] == "finished"
    assert attempts[0].returncode == 2 and f"Another run (process {os.getpid()}" in attempts[0].stderr


def test_credentials_reach_no_file(shards, s3):
    runs.train(shards, "run", f"save_folder={s3}", "loggers.file.filename=logs/${oc.env:AWS_SECRET_ACCESS_KEY}")
    secret = loopback.ENVIRONMENT["AWS_SECRET_ACCESS_KEY"].encode()
    for store in (Store("run"), Store(s3)):
        assert store.files() and not any(secret in (store / name).read() for name in store.files())


@dataclass
class Foreign:
    """Harmless, but unpickling it leaves a mark."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def rewrite(name, write):
    """Change a file of the newest checkpoint as its author could, so that the record agrees."""
    shelf = CheckpointStore(Store("run/checkpoints"))
    record, path = shelf.record("ba10"), Path("run/checkpoints/ba10", name)
    path.parent.mkdir(exist_ok=True)
    write(path)
    files = {file: measures for file, measures in record.files.items() if file != "state.pt"}
    shelf.publish(replace(record, files=files | {name: measure(path)}))


def with_foreign_state(path):
    torch.save(torch.load(path, weights_only=False) | {"extra": Foreign()}, path)


def with_foreign_shard(path):
    Path("run/checkpoints/ba10/state.pt").unlink()
    torch.distributed.checkpoint.save(
        {"state": {"model": {"extra": Foreign()}}}, checkpoint_id=path.parent, no_dist=True
    )


def with_foreign_metadata(path):
    Path("run/checkpoints/ba10/state.pt").unlink()
    path.write_bytes(pickle.dumps(Foreign()))


@pytest.mark.parametrize(
    ("name", "write"),
    [("state.pt", with_foreign_state), ("s/.metadata", with_foreign_shard), ("s/.metadata", with_foreign_metadata)],
)
def test_a_checkpoint_with_a_foreign_class_is_refused_unopened(shards, finished, name, write):
    shutil.copytree(finished, "run")
    rewrite(name, write)
    for load in (lambda: load_model("run", "last"), lambda: runs.train(shards, "run", "max_duration=11ba")):
        with pytest.raises(InputError, match="mkdir, and loading that could run any code"):
            load()
    assert not Path("unpickled").exists()


def test_an_algorithms_saved_text_is_never_evaluated(shards, finished):
    def with_code(path):
        saved = torch.load(path, weights_only=False)
        saved["state"]["algorithms"].append(("Alibi", {"repr": "Alibi(__import__('os').mkdir('evaluated'))"}))
        torch.save(saved, path)

    shutil.copytree(finished, "run")
    rewrite("state.pt", with_code)
    assert runs.train(shards, "run", "max_duration=11ba")["step"] == 11
    assert not Path("evaluated").exists()


def test_a_checkpoint_of_a_newer_format_is_not_taken_for_damage(shards, finished):
    shutil.copytree(finished, "run")
    record = Path("run/checkpoints/ba10/record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade composer-lm"):
        runs.train(shards, "run")


def test_resume_from_goes_back_once_and_not_at_each_requeue(shards, undisturbed):
    every = "save_num_checkpoints_to_keep=-1"
    runs.train(shards, "run", *RUN, every)
    interrupted(shards, "batch_start", 11, preempt, every, "resume_from=5")
    assert names() == ["ba5", "ba10", "ba12"]
    assert runs.train(shards, "run", *RUN, every, "resume_from=5")["resumed_from"] == [5, 12]
    runs.assert_same_run("run", undisturbed)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["load_path=run", "autoresume=false", "save_overwrite=true"], "save_overwrite would remove it"),
        (["load_path=run"], "use resume_from"),
        (["run_name=other", "run_dir=other", "save_folder=run/checkpoints"], "belongs to the run 'gpt'"),
        (["save_overwrite=true"], "Set autoresume=false too"),
    ],
)
def test_no_ordinary_mistake_costs_a_checkpoint(shards, overrides, message):
    runs.train(shards, "run")
    with pytest.raises(InputError, match=message):
        runs.train(shards, "run", "max_duration=20ba", *overrides)
    assert names() == ["ba5", "ba10"]


def test_a_last_step_that_evaluates_to_nan_is_not_finished(shards):
    PLANS["batch_end", 10] = lambda state: state.model.network.head.weight.data.fill_(3e38)
    with pytest.raises(Diverged, match="val/loss"):
        runs.train(shards, "run", "callbacks.meddler={}", "save_num_checkpoints_to_keep=1", "save_best.keep=0")
    assert names() == ["ba5"]


@pytest.mark.parametrize("fork", [True, False], ids=["another-run", "other-validation-data"])
def test_the_best_step_is_not_inherited_from_scores_that_do_not_compare(shards, tmp_path, fork):
    worst = "save_best={mode: max}"
    assert runs.train(shards, "run", worst)["best"]["step"] == 5
    other = runs.write_corpus(tmp_path / "other", start=5000)
    changes = ["run_dir=fork", "load_path=run", "load_which=last"] if fork else [f"eval_loader.dataset.local={other}"]
    assert runs.train(shards, "run", worst, "max_duration=15ba", *changes)["best"]["step"] == 15


def test_the_text_log_survives_a_resume(shards):
    interrupted(shards, "batch_start", 2, preempt, "loggers.file={}")
    runs.train(shards, "run", *RUN, "loggers.file={}")
    assert "[batch=1]" in Path("run/log-rank0.txt.1").read_text()
    assert "[batch=20]" in Path("run/log-rank0.txt").read_text()
