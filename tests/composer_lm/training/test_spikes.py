import math
import statistics
from pathlib import Path

import pytest
import torch

from composer_lm.callbacks.divergence import Diverged
from composer_lm.checkpoints.state_io import read_state
from composer_lm.distributed.signals import Preempted
from composer_lm.workflows.batch import batch_rows
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import runs, spikes
from tests.spikes import REWIND, SKIP_STEP

POISON = f"code_paths=[{Path(__file__).with_name('poison.py')}]"
NOT_FINITE_ONLY = "callbacks.rewind.min_rise=99"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return spikes.write_planted(tmp_path_factory.mktemp("planted"), {25, 26})


def train(shards, name, *settings):
    return runs.train(shards, name, *spikes.SETTINGS, *settings)


def skipped_steps(run):
    return [row["step"] for row in runs.rows(run) if row["train/skipped"]]


def test_the_skipped_steps_are_the_outliers_of_what_is_logged(planted):
    train(planted, "run", SKIP_STEP, "algorithms.gradient_clipping=null")

    def outliers(values):
        windows = ((step, values[max(0, step - 13) : step - 1]) for step in range(7, len(values) + 1))
        return {s for s, window in windows if values[s - 1] > statistics.mean(window) + 6 * statistics.stdev(window)}

    expected = outliers(runs.series("run", "train/loss")) | outliers(runs.series("run", "grad_norm"))
    assert skipped_steps("run") == sorted(expected) and 25 in expected
    assert "skipped step 25" in Path("run/report.html").read_text()


@pytest.mark.parametrize("optimizer", ["adamw", "anyprecision_adamw", "decoupled_adamw", "lion", "muon", "sgd"])
def test_a_skipped_step_changes_no_weight_moment_or_average(tmp_path, optimizer):
    settings = [f"optimizer={{name: {optimizer}, lr: 0.001, weight_decay: 0.001}}", "algorithms.ema.half_life=2ba"]
    settings += [POISON, "callbacks.poison.part=loss", "max_duration=3ba", "save_interval=1ba", "eval_loader=null"]
    train(spikes.write_planted(tmp_path, {3}, steps=3), "run", SKIP_STEP, *settings)
    before, after = (read_state(Path(f"run/checkpoints/ba{step}")) for step in (2, 3))
    assert skipped_steps("run") == [3]
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    for one, other in zip(after["optimizers"].values(), before["optimizers"].values(), strict=True):
        torch.testing.assert_close(one["state"], other["state"], rtol=0, atol=0)


@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_run_that_skips_every_step_stops(tmp_path, part):
    shards = spikes.write_planted(tmp_path, range(3, 99))
    with pytest.raises(Diverged, match=r"20 skipped steps.*at step 23"):
        train(shards, "run", SKIP_STEP, POISON, f"callbacks.poison.part={part}")


def test_the_window_is_saved(planted):
    train(planted, "undisturbed", SKIP_STEP, "max_duration=28ba")
    train(planted, "run", SKIP_STEP, "max_duration=20ba")
    train(planted, "run", SKIP_STEP, "max_duration=28ba")
    runs.assert_same_run("run", "undisturbed")


@pytest.fixture(scope="module")
def by_hand(planted, tmp_path_factory):
    train(planted, folder := tmp_path_factory.mktemp("by-hand"), "skip_batches=[[22, 29]]", *WITH_STATE)
    return folder


WITH_STATE = ["model.dropout=0.1", "algorithms.swa.swa_start=23ba", "train_loader.num_workers=1"]


@pytest.mark.parametrize(
    "settings",
    [
        ["save_num_checkpoints_to_keep=1", "save_interval=2ba"],
        ["save_interval=null", "save_best.keep=0", POISON, "callbacks.poison.part=loss"],
        [NOT_FINITE_ONLY, POISON, "callbacks.poison.part=gradient"],
    ],
)
def test_a_rewound_run_equals_one_that_skips_those_batches_by_hand(planted, by_hand, settings):
    summary = train(planted, "run", REWIND, *WITH_STATE, *settings)
    assert summary["rewinds"] == [{"step": 25, "skipped": [22, 29]}] and not summary["resumed_from"]
    runs.assert_same_run("run", by_hand)
    assert "rewound from a spike at step 25" in Path("run/report.html").read_text()


@pytest.mark.parametrize(("setting", "step"), [("eval_interval=5ba", 25), ("seed=17", 26), (SKIP_STEP, 26)])
def test_a_rewind_gets_over_an_evaluation_or_a_save_of_weights_that_are_not_finite(planted, setting, step):
    settings = [REWIND, NOT_FINITE_ONLY, POISON, "callbacks.poison.part=weights", "eval_interval=null", setting]
    assert train(planted, "run", *settings)["rewinds"] == [{"step": step, "skipped": [step - 3, step + 4]}]
    assert all(map(math.isfinite, runs.series("run", "train/loss")))


def test_rewinds_are_bounded_and_counted_across_restarts(tmp_path):
    shards = spikes.write_planted(tmp_path, {25, 31})
    for _ in range(2):
        with pytest.raises(Diverged, match=r"jumped.*step 23.*rewound 1 times.*max_rewinds"):
            train(shards, "run", REWIND, "callbacks.rewind.max_rewinds=1", "save_interval=1ba")
    summary = train(shards, "run", REWIND)
    assert [rewind["skipped"] for rewind in summary["rewinds"]] == [[22, 29], [22, 29]]

    def is_garbage(step, **options):
        rows = batch_rows(runs.GPT, runs.tiny(shards, "run", *spikes.SETTINGS), step=step, **options)
        return not next(rows)["text"].isascii()

    assert [is_garbage(25, rewinds=0), is_garbage(23, rewinds=1), is_garbage(23), is_garbage(25)] == [1, 1, 0, 0]


def test_a_run_that_is_stopped_at_every_step_is_rewound_alike(planted):
    settings = [REWIND, "save_num_checkpoints_to_keep=1", "max_duration=27ba", "eval_interval=null"]
    train(planted, "undisturbed", *settings)
    train(planted, "run", *settings, "max_duration=23ba", "eval_loader=null")
    for _ in range(4):  # at steps 24, 21 (after the rewind), 22 and 23
        with pytest.raises(Preempted):
            train(planted, "run", *settings, "max_wall_time=0.001s")
    assert train(planted, "run", *settings)["resumed_from"] == [23, 24, 21, 22, 23]
    runs.assert_same_run("run", "undisturbed")


def test_batch_follows_a_rewind_that_no_checkpoint_has(tmp_path):
    shards, settings = (
        spikes.write_planted(tmp_path, {24, 29}),
        [*spikes.SETTINGS, REWIND, "callbacks.rewind.max_rewinds=1"],
    )
    with pytest.raises(Diverged, match="step 21"):
        train(shards, "run", *settings)
    assert not next(batch_rows(runs.GPT, runs.tiny(shards, "run", *settings), step=21))["text"].isascii()


def test_a_rewind_resets_what_the_recipe_has_gained_since_its_checkpoint(planted, by_hand):
    train(planted, "run", REWIND, *WITH_STATE, "algorithms.swa=null", "max_duration=22ba")
    train(planted, "run", REWIND, *WITH_STATE)
    runs.assert_same_run("run", by_hand)


def test_a_rewind_stays_after_resume_from_and_brings_a_later_skip_forward(planted):
    settings = [REWIND, "save_interval=1ba", "eval_loader=null"]
    train(planted, "run", *settings, "max_duration=24ba")
    summary = train(planted, "run", *settings, "resume_from=23", "skip_batches=[[35, 36]]", "max_duration=28ba")
    assert (summary["rewinds"][0]["skipped"], summary["skipped_batches"]) == ([24, 31], [[27, 28]])
    with pytest.raises(InputError, match="resume_from=23 has acted already"):
        train(planted, "run", *settings, "resume_from=23", "skip_batches=[[35, 39]]")


def test_rewind_needs_checkpoints(planted):
    with pytest.raises(InputError, match="save_folder"):
        train(planted, "run", REWIND, "save_folder=null")


def test_the_gradient_norm_is_logged_with_any_clipping_or_none(shards):
    kinds = {
        "none": "null",
        "norm": "{clipping_threshold: 0.01}",
        "value": "{clipping_type: value, clipping_threshold: 1e-4}",
    }
    for name, clipping in kinds.items():
        runs.train(shards, name, "max_duration=1ba", f"algorithms.gradient_clipping={clipping}")
    assert len({runs.series(name, "grad_norm")[0] for name in kinds}) == 1


def test_a_step_without_a_scored_token_logs_no_loss(tmp_path):
    Path("pairs.jsonl").write_text(f'{{"prompt": "{"x" * 70}", "response": "{"y" * 25}"}}\n')
    convert(["pairs.jsonl"], "pairs", tokenizer="bytes", seq_len=96, val_fraction=0)
    settings = ["max_seq_len=32", "global_train_batch_size=1", "max_duration=3ba", "train_loader.dataset.shuffle=false"]
    runs.train("pairs", "run", *settings, SKIP_STEP)
    assert ["train/loss" in row for row in runs.rows("run")] == [False, False, True]


@pytest.mark.parametrize("teaches", [False, True])
def test_the_z_loss_is_trained_on_and_logged_apart(shards, finished, teaches):
    settings = ["max_duration=2ba", "optimizer={name: sgd, lr: 0.5}", "scheduler={name: constant}"]
    settings += [f"distillation.teacher={finished}"] * teaches
    runs.train(shards, "plain", *settings)
    runs.train(shards, "run", *settings, f"task={{name: {'distillation' if teaches else 'causal_lm'}, z_loss: 0.01}}")
    (first, second), (plain_first, plain_second) = runs.rows("run"), runs.rows("plain")
    assert first["train/loss"] == pytest.approx(plain_first["train/loss"], abs=1e-6)
    assert first["train/aux_loss"] == pytest.approx(0.01 * math.log(257) ** 2, rel=0.02)
    assert first["grad_norm"] != plain_first["grad_norm"] and second["train/loss"] != plain_second["train/loss"]
    assert runs.train(shards, "run", *settings, "max_duration=3ba")["resumed_from"] == [2]
