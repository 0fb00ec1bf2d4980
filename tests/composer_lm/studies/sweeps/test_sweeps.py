import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import yaml

from composer_lm.cli import main
from composer_lm.recipe.loading import load_recipe
from composer_lm.studies.process import Curve
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.results import ranked_table, write_results
from composer_lm.studies.sweeps.study import Study
from composer_lm.workflows.fit import fit
from composer_lm.workflows.sweep.check import check_components, check_recipes
from data_tools.common.errors import InputError
from tests import runs

RATE = {"optimizer.lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1e-1}}
CONDITIONAL = {
    "optimizer.name": {"values": ["muon", "adamw"]},
    "optimizer.momentum": {"values": [0.8, 0.9], "when": {"optimizer.name": "muon"}},
}


def define(parameters=RATE, overrides=(), **keys):
    usual = {"recipe": runs.GPT, "parameters": parameters, "method": "random", "metric": {"name": "val/loss"}}
    Path("s.yaml").write_text(yaml.safe_dump(usual | {"run_cap": 4} | keys, sort_keys=False))
    return Sweep.read("s.yaml", overrides)


def search(sweep, value=lambda settings: 1.0):
    study, tried = Study(sweep), []
    for trial, settings in study.trials():
        study.finish(trial, value(settings))
        tried.append(settings)
    return tried


def test_a_grid_takes_each_point_once_and_a_conditional_parameter_only_where_it_applies():
    tried = search(define(CONDITIONAL, method="grid", run_cap=None))
    assert [tuple(settings.values()) for settings in tried] == [("muon", 0.8), ("muon", 0.9), ("adamw",)]


def test_random_values_follow_their_distributions_and_do_not_repeat_after_a_restart():
    space = RATE | {"model": {"parameters": {"d_model": {"distribution": "q_uniform", "min": 32, "max": 96, "q": 32}}}}
    tried = search(define(space, run_cap=12)) + search(define(space, run_cap=24))
    rates = {settings["optimizer.lr"] for settings in tried}
    assert len(rates) == 24 and 1e-4 < statistics.median(rates) < 1e-2
    assert {repr(settings["model.d_model"]) for settings in tried} == {"32", "64", "96"}


def test_a_bayesian_search_closes_in_on_the_optimum():
    def miss(settings):
        return abs(math.log10(settings["optimizer.lr"]) + 2)

    tried = search(define(method="bayes", run_cap=25), miss)
    assert statistics.median(map(miss, tried[15:])) < 0.6  # a random search has 1


def test_a_sweep_ends_at_its_target():
    assert len(search(define(metric={"name": "val/loss", "target": 1.5}))) == 1


def test_a_trial_is_left_to_a_living_driver_and_taken_over_from_a_dead_one():
    sweep = define(storage="sqlite:///elsewhere.db")
    first = Study(sweep).trials()
    trial, settings = next(first)
    assert next(Study(sweep).trials())[0].number == 1
    first.close()
    resumed, same = next(Study(sweep).trials())
    assert (resumed.number, same) == (trial.number, settings)


def test_a_sweep_does_not_go_on_under_other_terms():
    search(define())
    with pytest.raises(InputError, match="1000ba -> 5ba"):
        Study(define(overrides=["max_duration=5ba"]))


def test_finished_trials_rank_first_and_the_best_recipe_has_the_winners_settings():
    sweep = define(
        {"seed": {"values": [0, 1, 2, 3]}},
        ["save_folder=elsewhere"],
        method="grid",
        metric={"name": "val/accuracy", "goal": "maximize"},
        early_terminate={"type": "hyperband", "min_iter": 2},
    )
    study, curves = Study(sweep), [[0.1, 0.5, 0.6], [0.9, 0.4, 1.0], [], [0.0, 0.6, 0.7]]
    for (trial, _), curve in zip(study.trials(), curves, strict=True):
        if not curve:
            study.fail(trial, "<no memory>")
        elif not any(study.report(trial, n, value, may_prune=True) for n, value in enumerate(curve, 1)):
            study.finish(trial, max(curve))
    rows = [line.split()[1:4] for line in ranked_table(sweep, study.ranking()).splitlines()[1:]]
    assert rows == [["3", "finished", "0.7"], ["0", "finished", "0.6"], ["1", "pruned", "0.9"], ["2", "failed", "-"]]
    write_results(sweep, study.ranking())
    best = load_recipe("sweeps/s/best.yaml")
    assert (best.seed, best.run_dir, best.save_folder) == (3, "runs/s-best", "elsewhere/s-best")
    assert "&lt;no memory&gt;" in Path("sweeps/s/report.html").read_text()


def test_a_lucky_seed_does_not_win_and_a_categorical_parameter_is_plotted():
    space = {"model.mlp": {"values": ["relu2", "swiglu"]}, "seed": {"values": [1, 2]}}
    sweep, losses = define(space, method="grid"), iter([1.0, 3.0, 1.6, 1.5])
    search(sweep, lambda _: next(losses))
    write_results(sweep, ranking := Study(sweep).ranking())
    best = load_recipe("sweeps/s/best.yaml")
    assert (best.model["mlp"], best.seed) == ("swiglu", 17) and "within the noise" in ranked_table(sweep, ranking)
    assert "trial 0, finished at relu2: 1<" in Path("sweeps/s/report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"parameters": {"model.n_layer": {"value": 1}}}, r"s.yaml:3: model.n_layer: .*Did you mean 'n_layers'"),
        ({"parameters": {"global_train_batch_size": {"min": 0, "max": 8}}}, "greater than 0"),
        ({"parameters": {"global_train_batch_size": {"values": [8, 800]}}}, "fewer than one batch"),
        ({"parameters": {"optimizer.lr": {"values": [0.1, "fast"]}}}, "'fast' does not fit"),
        ({"parameters": CONDITIONAL | {"optimizer.momentum": {"value": 0.9}}}, "'adamw' has no such option"),
        ({"parameters": {"seed": {"value": 1, "when": {"model.mlp": "gelu"}}}}, "written above"),
        ({"parameters": {"seed": {"min": 1}}}, "needs `max` and `min`"),
        ({"parameters": {"optimizer.lr": {"distribution": "log_uniform", "min": 0.01, "max": 0.1}}}, "powers of e"),
        ({"parameters": {"run_dir": {"value": "x"}}}, "sets this for each trial"),
        ({"method": "grid"}, "cannot count"),
        ({"program": "train.py"}, "W&B hosts"),
        ({"seeds": [1, 1]}, "here twice"),
        ({"seeds": 2, "parameters": {"seed": {"value": 1}}}, "a parameter too"),
        ({"run_cap": None}, "Add `run_cap`"),
        ({"metric": {"name": "test/loss"}}, "chosen on the test split"),
        (
            {"parameters": {"eval_loader.label": {"value": "val"}, "eval_loader.dataset.split": {"value": "test"}}},
            "test",
        ),
        ({"metric": {"name": "val/los"}}, "Did you mean 'val/loss'"),
        ({"metric": {"name": "val/accuracy"}}, "goal: maximize"),
        ({"early_terminate": {"type": "hyperband", "max_iter": 9}}, "either `min_iter`"),
    ],
)
def test_a_mistake_anywhere_in_the_space_is_told_before_the_first_trial(shards, keys, told):
    with pytest.raises(InputError, match=told):
        sweep = define(overrides=runs.tiny(shards, "run"), **keys)
        check_recipes(sweep)
        check_components(sweep)
    assert not Path("sweeps").exists()


def test_the_check_of_a_large_space_has_every_value():
    wide = {f"variables.{name}": {"values": [1, 2, 3]} for name in "abcdef"}
    rare = {"seed": {"values": [7, 8], "when": dict.fromkeys(wide, 3)}}
    assert {corner.get("seed") for corner in define(wide | rare).space.corners()} == {None, 7, 8}


@pytest.mark.parametrize("path", sorted((runs.ROOT / "recipes/sweeps").glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_sweep_passes_the_check(path, shards):
    sweep = Sweep.read(path, [f"variables.data_local={shards}"])
    check_recipes(sweep)
    check_components(sweep)
    assert sweep.size > 1


def test_a_curve_waits_for_whole_lines_and_follows_a_resume(tmp_path):
    file, curve = tmp_path / "metrics.jsonl", Curve(tmp_path, "m")
    file.write_text('{"step": 0, "m": 9}\n{"step": 1, "m": 3}\n{"step": 2, ')
    curve.read_on()
    with file.open("a") as more:
        more.write('"m": 2}\n')
    curve.read_on()
    assert curve.values == [3, 2]
    file.unlink()
    file.write_text('{"step": 1, "m": 4}\n')
    curve.read_on()
    assert curve.values == [4]
    curve.close()


def test_overrides_may_be_spelt_as_a_wandb_agent_spells_them(shards, capsys):
    dashed = ["--optimizer.lr=1e-05", "--seed", "3", "--json", "--eval_interval=None", "--tf32=False", "--eval_first"]
    assert main(["plan", runs.GPT, *runs.tiny(shards, "run"), *dashed, "--world-size", "2"]) == 0
    planned = json.loads(capsys.readouterr().out)
    recipe = planned["recipe"]
    assert [recipe[key] for key in ("seed", "eval_interval", "tf32", "eval_first")] == [3, None, False, True]
    assert (recipe["optimizer"]["lr"], planned["world_size"]) == (1e-5, 2)


def test_fit_takes_a_mapping_again_and_again(shards, tmp_path):
    def loss(name, rate):
        sizes = {"model.d_model": np.int64(32), "model.n_layers": 1, "max_duration": "3ba", "save_folder": None}
        places = {"variables.data_local": shards, "run_dir": tmp_path / name}
        return fit(runs.GPT, sizes | places | {"optimizer.lr": rate})["metrics"]["val/loss"]

    assert loss("a", 1e-2) == loss("b", 1e-2) < loss("c", 1e-5)


def test_under_a_wandb_agent_a_run_has_its_own_folder_and_joins_the_agents_run(shards, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "run1")
    wandb.teardown()  # it reads the environment once
    try:
        assert main(["train", runs.GPT, *runs.tiny(shards, "run"), "--max_duration=2ba"]) == 0
    finally:
        wandb.teardown()
    assert runs.summary("run-sweep1/run1")["wandb"]["run_id"] == "run1"
    assert list(Path("run-sweep1/run1/wandb").glob("offline-run-*/run-run1.wandb"))


@pytest.mark.parametrize("name", ["best.yaml", "trials.json", "report.html"])
def test_a_sweep_replaces_its_own_results_and_no_other_file(name, capsys):
    sweep = define(run_cap=1)
    search(sweep)
    for _ in range(2):
        write_results(sweep, Study(sweep).ranking())
    (sweep.folder / name).write_text("mine")
    assert main(["sweep", "s.yaml"]) == 2
    assert "would be lost" in capsys.readouterr().err and (sweep.folder / name).read_text() == "mine"


def test_a_sweep_does_not_store_a_secret_among_its_parameters():
    with pytest.raises(InputError, match="holds a secret"):
        Study(define({"loggers.mlflow.tracking_uri": {"values": ["https://hunter2@host"]}}))
    assert b"hunter2" not in Path("sweeps/s/study.db").read_bytes()


def test_a_grid_over_a_huge_range_is_refused():
    with pytest.raises(InputError, match="over the limit"):
        _ = define({"seed": {"min": 0, "max": 10**12}}, method="grid").grid
