import os
import signal
from pathlib import Path

import pytest
import torch
from streaming import LocalDataset

from composer_lm.distributed.signals import Preempted
from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.generate import generate
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from tests import runs

OVERFIT = [
    "optimizer.lr=0.03",
    "scheduler={name: constant}",
    "max_duration=200ba",
    "callbacks.early_stopping={patience: 2}",
]
WATCHED = [
    f"code_paths=[{Path(__file__).with_name('logging_model.py')}]",
    "model.name=publishing",
    "train_loader.dataset.shuffle=false",
    "device_train_microbatch_size=2",
    "callbacks.generate={prompts: [The], interval: 4ba, max_new_tokens: 9, temperature: 0}",
    "callbacks.histograms.interval=10ba",
    "eval_first=true",
]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Few training rows, and all three splits."""
    return runs.write_corpus(tmp_path_factory.mktemp("three"), train=24 * 32, test=11 * 32 - 5)


def scores_of_test(summary):
    return {name: value for name, value in summary["metrics"].items() if name.startswith("test/")}


@pytest.mark.parametrize("extra", [[], ["algorithms.ema.half_life=2ba"]], ids=["plain", "ema"])
@pytest.mark.parametrize("which", ["best", "last"])
def test_an_overfitting_run_stops_and_tests_the_chosen_step(three, which, extra):
    summary = runs.train(three, "run", *OVERFIT, *extra, f"test_checkpoint={which}")
    losses = {row["step"]: row["val/loss"] for row in runs.rows("run") if "val/loss" in row}
    best = min(losses, key=losses.get)
    assert (summary["status"], summary["best"]["step"], summary["step"]) == ("stopped_early", best, best + 10)
    assert summary["tested_step"] == (best if which == "best" else best + 10)
    assert scores_of_test(summary) == pytest.approx(score("run", three, "test", str(summary["tested_step"])))


def test_patience_is_reset_once(three):
    stopped = runs.train(three, "run", *OVERFIT)["step"]
    for _ in range(2):
        assert (
            runs.train(three, "run", *OVERFIT, "callbacks.early_stopping.reset_patience=true")["step"] == stopped + 10
        )
    assert len(runs.series("run", "test/loss")) == 1


def test_a_run_preempted_while_testing_does_just_that_again(three, monkeypatch):
    runs.train(three, "undisturbed")
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        patch.setattr("composer_lm.training.evaluation.adopt_averages", lambda _: os.kill(os.getpid(), signal.SIGTERM))
        runs.train(three, "run", "test_checkpoint=last")
    assert not scores_of_test(runs.summary("run"))
    assert runs.train(three, "run")["status"] == "finished"
    runs.assert_same_run("run", "undisturbed")


def test_the_test_split_can_be_left_alone_and_must_exist_if_asked_for(three, shards):
    assert not scores_of_test(runs.train(three, "run", "test_checkpoint=none", "max_duration=1ba"))
    with pytest.raises(InputError, match="no test split"):
        runs.train(shards, "other", "test_checkpoint=best")


def test_more_evaluation_leaves_training_as_it_was(shards, finished):
    place = f"local: {shards}"
    loaders = f"[{{dataset: {{{place}, split: val}}}}, {{label: seen, max_rows: 5, dataset: {{{place}}}}}]"
    summary = runs.train(shards, "run", f"eval_loader={loaders}", "eval_first=true")
    assert runs.series("run", "train/loss") == runs.series(finished, "train/loss")
    assert [row["step"] for row in runs.rows("run") if "seen/loss" in row] == [0, 5, 10]
    ids = torch.stack([torch.tensor(LocalDataset(shards, "train")[n]["tokens"].tolist()) for n in range(5)])
    logits = load_model("run", "last").network.logits(ids[:, :-1]).transpose(1, 2)
    metrics = summary["metrics"]
    assert metrics["seen/loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, ids[:, 1:]).item(), abs=1e-5)
    assert metrics["val/nll_per_document"] == pytest.approx(metrics["val/loss"] * (21 * 31 - 7))  # there is one


@pytest.mark.faults
def test_watching_gives_the_same_on_one_rank_and_on_two(three, tmp_path):
    layouts = {"fsdp": [], "ddp": ["fsdp_config=null"]}
    launches = [runs.tiny(three, name, *WATCHED, *layout) for name, layout in layouts.items()]
    runs.train_on_ranks(2, [*launches, runs.tiny(three, "overfit", *OVERFIT)], tmp_path)
    one = runs.train(three, "one", *WATCHED)

    first_batch = torch.tensor([LocalDataset(three, "train")[n]["tokens"].tolist() for n in range(8)])
    assert runs.series("one", "ids/mean")[0] == pytest.approx(first_batch.float().mean().item() / 2)
    samples = runs.tables("one", "samples")
    assert list(samples) == [4, 8, 10]
    assert "".join(samples[10][0]) == "".join(generate("one", "The", "last", max_new_tokens=9, temperature=0))
    histograms = {name: counts for name, _, counts in runs.tables("one", "histograms")[10]}
    assert histograms["param/head.weight"] == runs.weights("one")["network.head.weight"].histogram(32)[0].tolist()

    for name in layouts:
        assert runs.series(name, "ids/mean") == pytest.approx(runs.series("one", "ids/mean"))
        assert runs.series(name, "train/loss") == pytest.approx(runs.series("one", "train/loss"), abs=1e-4)
        assert runs.tables(name, "samples") == samples
        assert [sum(row[2]) for row in runs.tables(name, "histograms")[10]] == list(map(sum, histograms.values()))
        assert scores_of_test(runs.summary(name)) == pytest.approx(scores_of_test(one), rel=1e-3)
    overfit = runs.summary("overfit")
    assert overfit["tested_step"] == overfit["best"]["step"] < overfit["step"]
    assert scores_of_test(overfit) == pytest.approx(score("overfit", three, "test"), rel=1e-5)
