from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from composer_lm.studies.ladders.definition import Ladder, Rung
from composer_lm.studies.ladders.ledger import Ledger
from composer_lm.workflows.ladder.check import check_recipes, plan_rungs
from data_tools.common.errors import InputError
from tests import runs
from tests.finished_runs import write_finished

SIZES = {"small": {"model": {"d_model": 16}}, "large": {"model.d_model": 32, "tokens_per_parameter": [0.1]}}


@pytest.fixture
def define(shards):
    def read(*overrides, **keys):
        settings = {"variables.data_local": shards, "model.n_layers": 1, "global_train_batch_size": 8}
        usual = {"recipe": runs.GPT, "settings": settings, "sizes": SIZES, "budgets": ["2560tok", "5ba"]}
        Path("l.yaml").write_text(yaml.safe_dump(usual | {"warmup": "2ba"} | keys, sort_keys=False))
        return Ladder.read("l.yaml", overrides)

    return read


def test_a_rung_that_branches_from_a_shorter_one_equals_a_run_of_its_own(define):
    ladder = define("model.base_width=16")
    (short, long, large), warnings = plan_rungs(ladder)
    assert [(rung.steps, rung.own_steps) for rung in (short, long)] == [(5, 5), (10, 6)]
    assert large.steps == -(-(2 * 257 * 32 + 4 * 32 * 32 + 3 * 32 * 128 + 3 * 32 + 16) // 2560)
    assert [warning.split()[0] for warning in warnings] == [long.name, large.name]  # of more than one epoch
    for rung in (short, long):
        runs.fit(ladder.recipe, ladder.rung_overrides(rung))
    runs.fit(ladder.recipe, [*ladder.rung_overrides(long), "run_dir=alone", "load_path=null", "load_which=null"])
    assert runs.summary(ladder.rung_folder(long))["resumed_from"] == [4]
    torch.testing.assert_close(runs.weights("alone"), runs.weights(ladder.rung_folder(long)), rtol=0, atol=0)
    assert Ledger(ladder).row(long)["loss"] == runs.series("alone", "val/loss")[-1]


def test_a_size_belongs_to_one_process_and_between_machines_to_one_folder(define):
    here, there = (Ledger(define(storage="sqlite:///shared.db", ladder_dir=name)) for name in ("here", "there"))
    with here.claim("small") as first, Ledger(here.ladder).claim("small") as beside_it:
        assert (first, beside_it) == (True, False)
    for ledger, size, is_its in ((there, "small", False), (there, "large", True), (here, "small", True)):
        with ledger.claim(size) as is_ours:
            assert is_ours == is_its
    with pytest.raises(InputError, match="other settings"):
        Ledger(define("seed=3", storage="sqlite:///shared.db", ladder_dir="third"))


def test_a_size_keeps_its_settings_and_its_shards_once_it_has_a_checkpoint(define):
    rungs = [Rung("small", 5, 4, None, data="a")]
    with Ledger(define(), rungs).claim("small"):
        Ledger(define(cooldown=0.5), rungs)
    write_finished("ladders/l/small/5ba", {}, {"checkpoint": "step-5"})
    Ledger(define(budgets=["50ba"], sizes=SIZES | {"new": {}}), rungs)
    for keys, data, message in (
        ({"cooldown": 0.5}, "a", "cooldown"),
        ({}, "b", "shards"),
        ({"sizes": {"new": {}}}, "a", "not list"),
    ):
        with pytest.raises(InputError, match=message):
            Ledger(define(**keys), [replace(rungs[0], data=data)])


def test_a_rung_continues_from_one_that_has_saved_the_step(define):
    first, second, third = define().rungs("small", [12, 13, 30])
    assert first.stable_steps == second.stable_steps and second.parent == third.parent == first


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        ([], {"budgets": []}, "no budget"),
        ([], {"warmup": "5ba"}, "Shorten `warmup`"),
        ([], {"warmup": "0.1dur"}, "share the warm-up"),
        ([], {"metric": "val/los"}, "Did you mean 'val/loss'"),
        ([], {"sizes": {"../a": {}}}, "name a folder"),
        ([], {"sizes": {"odd": {"model.d_model": 30}}}, r"l.yaml:\d+: sizes.odd: .*n_heads"),
        (["scheduler.t_warmup=3ba"], {}, "sets scheduler"),
        (["phases=[{start: 0.5dur, global_train_batch_size: 4}]"], {}, "Replace `dur`"),
        (["algorithms.seq_length_warmup={}"], {}, "fraction of the run"),
        ([], {"metric": "val/accuracy"}, "for a loss"),
        (["callbacks.early_stopping={}"], {}, "whole budget"),
    ],
)
def test_a_mistake_is_refused_before_the_first_rung(define, overrides, keys, message):
    with pytest.raises(InputError, match=message):
        check_recipes(ladder := define(*overrides, **keys))
        plan_rungs(ladder)
    assert not Path("ladders").exists()


def test_the_shipped_ladder_passes_the_check(shards):
    ladder = Ladder.read(runs.ROOT / "recipes/ladders/gpt.yaml", [f"variables.data_local={shards}"])
    check_recipes(ladder)
    assert len(plan_rungs(ladder)[0]) >= 9
