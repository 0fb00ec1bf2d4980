"""`composer-lm runs`, against scipy's tests."""

import csv
import io
import json

import pytest
from scipy import stats

from composer_lm.cli import main
from tests.finished_runs import write_finished

LOSSES = {0.1: [3.0, 3.02, 2.99], 0.2: [2.9, 3.2, 3.1], 0.3: [3.5, 3.52], 0.4: [3.6]}


def rows(capsys, *arguments):
    assert main(["runs", *arguments, "--json"]) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def test_seeds_are_grouped_and_ranked_by_their_mean_with_a_test_against_the_best(capsys):
    for rate, losses in LOSSES.items():
        for seed, loss in enumerate(losses):
            settings = {"seed": seed, "optimizer": {"lr": rate}, "max_wall_time": f"{seed + 1}h"}
            write_finished(f"runs/deep/lr{rate}-{seed}", {"val/loss": loss}, **settings)
    write_finished("runs/unfinished", {"val/loss": 1.0}, {"status": "preempted"}, seed=9, optimizer={"lr": 0.1})
    *found, unfinished = rows(capsys, "runs", "runs/deep")
    assert [(row["name"], row["settings"]["optimizer.lr"]) for row in found[:2]] == [("lr0.1-*", 0.1), ("lr0.2-*", 0.2)]
    score = found[0]["metrics"]["val/loss"]
    assert (score["low"], score["high"]) == pytest.approx(stats.ttest_1samp(LOSSES[0.1], 0).confidence_interval())
    expected = [stats.ttest_ind(LOSSES[0.1], LOSSES[rate], equal_var=rate == 0.4).pvalue for rate in (0.2, 0.3, 0.4)]
    assert [row["p_value"] for row in found[1:]] == pytest.approx(expected)
    assert [row["within_noise"] for row in found] == [None, True, False, False] and not unfinished["verdict"]
    assert main(["runs"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "3.0033 ± 0.0379" in lines[1] and "within the noise" in lines[2] and "worse" in lines[3]


def test_single_seeds_are_never_called_different_and_a_repeated_seed_is_no_evidence(capsys):
    for name, score in (("a", 0.5), ("b", 0.51), ("c", 0.9)):
        write_finished(name, {"t/acc": score, "t/acc_stderr": 0.02}, seed=1)
    assert [row["verdict"][:7] for row in rows(capsys, "a", "b", "--metric", "t/acc")] == ["best", "within "]
    assert [row["verdict"][:7] for row in rows(capsys, "a", "c", "--metric", "t/acc")] == ["best", "unknown"]
    assert rows(capsys, "a", "c", "--metric", "t/acc", "--mode", "min")[0]["name"] == "a"


def test_what_follows_the_seed_or_the_machine_is_no_difference_and_an_old_score_is_named(capsys):
    for seed in (1, 2):
        settings = {"train_loader": {"dataset": {"shuffle_seed": seed}}, "device_train_microbatch_size": seed}
        write_finished(f"a{seed}", {"own/score": 2.0}, seed=seed, **settings)
    write_finished(
        "b", {"own/score": 3.0}, {"step": 12}, seed=1, tokenizer="x", save_best={"monitor": "own/score", "mode": "max"}
    )
    assert main(["runs", ".", "--metric", "own/score", "--json"]) == 0
    output = capsys.readouterr()
    best, other = map(json.loads, output.out.splitlines())
    assert (best["name"], best["verdict"], other["seeds"]) == ("b", "best", [1, 2])
    assert {key.partition(".")[0] for key in best["settings"]} == {"tokenizer", "save_best"}
    assert output.err.count("before its last step") == 1


def test_csv_has_every_score_and_keeps_text_from_being_a_formula(capsys):
    write_finished("=1+1", {"val/loss": 2.0, "t/acc": 0.5}, seed=1, tokenizer="@x")
    write_finished("b", {"val/loss": 3.0}, seed=1)
    assert main(["runs", ".", "--csv"]) == 0
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first["name"], first["tokenizer"], first["t/acc"], second["val/loss"]) == ("'=1+1", "'@x", "0.5", "3.0")


def test_a_real_run_counts_its_flops_and_its_parameters_without_embeddings(finished, capsys):
    summary = json.loads((finished / "summary.json").read_text())
    assert summary["non_embedding_parameters"] == summary["parameters"] - 2 * 257 * 32
    matrices = 2 * (4 * 32 * 32 + 3 * 32 * 128) + 257 * 32
    assert rows(capsys, str(finished))[0]["flops"] == (6 * matrices + 12 * 2 * 32 * 32) * summary["tokens"]
    assert main(["runs", str(finished), "--metric", "val/los"]) == 2 and "val/loss" in capsys.readouterr().err
