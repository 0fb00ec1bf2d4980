import subprocess
import sys
from pathlib import Path

import pytest

from composer_lm.recipe.loading import load_recipe

ROOT = Path(__file__).parents[3]
LOADERS = "eval_loader:\n- {label: a, dataset: {local: x}}\n- label: b\n  dataset:\n    local: y"


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_loads_and_describes_a_model(path, clock):
    recipe = load_recipe(path, ["variables.data_local=here", "max_duration=3ba"])
    assert recipe.train_loader.dataset.local == "here"
    assert recipe.run_dir == f"runs/{path.stem}"
    recipe.component("model").build(clock, vocab_size=16, max_seq_len=8, labels=["a", "b"])


def test_keys_are_checked_without_importing_torch():
    script = """
import sys
from composer_lm import registry
from composer_lm.recipe.components import Component
from composer_lm.recipe.loading import load_recipe

place = load_recipe("base.yaml").place("model")
for entries in registry.SECTIONS.values():
    for name in entries:
        Component(entries, name, {}, place).check_keys()
print(sorted({"torch", "composer", "streaming", "transformers"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": ROOT}, capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("max_duraton=5ba", "unknown key. Did you mean 'max_duration'?"),
        ("train_loader.dataset.shufle=true", "Did you mean 'shuffle'?"),
        ("eval_loader.dataset.splt=test", "Did you mean 'split'?"),
        ("fsdp_config.sharding=x", "unknown key"),
        ("model.n_layer=2", "Did you mean 'n_layers'?"),
        ("model.name=gtp", "unknown model 'gtp'"),
        ("optimizer.name=adam", "Did you mean 'adamw'?"),
        ("optimizer.params=[]", "Remove it."),
        ("scheduler.warmup=5ba", "Did you mean 't_warmup'?"),
        ("callbacks.speed_monitr={}", "Did you mean 'speed_monitor'?"),
        ("callbacks.nan_monitor.every=2", "no such option"),
        ("callbacks.lr_monitor=false", "Write a mapping"),
        ("algorithms.alibi={}", "cannot be used here"),
        ("algorithms.gradient_cliping=null", "Did you mean 'gradient_clipping'?"),
        ("loggers.wandb=null", "the recipe has none"),
        ("variables.dta=x", "Did you mean 'data'?"),
        ("variables.sizes.widht=8", "Did you mean 'sizes.width'?"),
        ("seed=abc", "'abc' does not fit here. Write a valid integer."),
        ("seed=true", "true does not fit here. Write a number."),
        ("eval_loader.num_workers=yes", "Write a number."),
        ("device_train_microbatch_size=true", "Write a number."),
        ("device_train_microbatch_size=atuo", "Write a valid integer or 'auto'. Did you mean 'auto'?"),
        ("global_train_batch_size=0", "Write a number greater than 0."),
        ("precision=ampbf16", "Did you mean 'amp_bf16'?"),
        ("train_loader.dataset.cache_limit=lots", "as in 20gb"),
        ("model=null", "null does not fit here. Write a mapping"),
        ("optimizer=adamw", "Write a mapping"),
        ("train_loader.dataset=corpus", "Write a mapping"),
        ("fsdp_config=true", "Write a mapping"),
        ("callbacks=[lr_monitor]", "Write a mapping"),
        ("code_paths=mine.py", "Write a list"),
        ("model={d_model: 8}", "`name` is missing"),
        ("max_duration=100", "as in 1000ba"),
        ("max_duration=0.5dur", "fraction of itself"),
        ("eval_interval=10min", "wall-clock"),
        ("save_interval=0ba", "duration of zero"),
        ("save_folder=", "save_folder=null"),
        ("seed=[1", "not a YAML value"),
        ("run_name=${seed", "not a YAML value"),
        ("run_name=${variables.dta}", "Did you mean 'data'?"),
        ("max_duration.unit=ba", "Set it whole"),
        ("optimizer.betas.2=0.5", "a list of 2"),
        ("extends=other.yaml", "only a file"),
    ],
)
def test_a_mistaken_override_is_told_with_its_key_and_its_mend(refusal, override, told):
    message = refusal("base.yaml", override)
    assert message.startswith(f"command line: {override.partition('=')[0]}: ")
    assert told in message


@pytest.mark.parametrize("override", ["seed", "=3", "model..name=gpt"])
def test_an_override_must_be_a_key_and_a_value(refusal, override):
    assert "Write key=value" in refusal("base.yaml", override)


def test_a_misspelt_section_is_blamed_on_the_override_that_made_it(refusal):
    assert refusal("base.yaml", "modle.n_layers=2") == "command line: modle: unknown key. Did you mean 'model'?"


@pytest.mark.parametrize(
    ("text", "place", "told"),
    [
        ("extend: base.yaml", "2: extend", "Did you mean 'extends'?"),
        ("model:\n  n_layer: 2", "3: model.n_layer", "Did you mean 'n_layers'?"),
        ("model:", "2: model", "Write a mapping"),
        ("variables: 5\nmodel: {d_model: 8}\ntrain_loader: null\neval_loader: null", "2: variables", "a mapping"),
        ("variables: {dta: x}", "2: variables.dta", "Did you mean 'data'?"),
        ("algorithms:\n  gradient_clipping: false", "3: algorithms.gradient_clipping", "Write a mapping"),
        ("algorithms:\n  gradient_cliping:", "3: algorithms.gradient_cliping", "Did you mean 'gradient_clipping'?"),
        (LOADERS + "\n    splt: val", "7: eval_loader.1.dataset.splt", "Did you mean 'split'?"),
        (LOADERS + "\n    split: ${sede}", "7: eval_loader.1.dataset.split", "refers to no key"),
        (LOADERS + "\n  num_workers: on", "7: eval_loader.1.num_workers", "Write a number."),
        ("eval_loader:\n- label: a", "3: eval_loader.0.dataset", "required"),
        ("eval_loader: ${variables.e}\nvariables: {e: {dataset: {lcal: x}}}", "2: eval_loader.dataset.lcal", "'local'"),
        ("run_name: ${variables.data", "2: run_name", "malformed"),
        ("run_name: ${oc.env:NO_SUCH_VARIABLE}", "2: run_name", "NO_SUCH_VARIABLE is not set"),
        ("run_name: ${env:HOME}", "2: run_name", "correct the reference"),
        ("run_name: ${run_dir}", "2: run_name", "Recursive"),
        ("seed: ???", "2: seed", "seed=VALUE"),
        ("on: 1", "", "unknown key"),
    ],
)
def test_a_mistake_in_a_file_is_told_with_its_line(refusal, child, text, place, told):
    message = refusal(child(text))
    assert message.startswith(f"child.yaml:{place}")
    assert told in message


def test_a_mistake_in_a_parent_is_told_with_the_parents_line(refusal, write, child, base):
    write("base.yaml", base.replace("lr:", "rl:"))
    assert refusal(child("optimizer: {eps: 1e-6}")).startswith("base.yaml:8: optimizer.rl: ")


@pytest.mark.parametrize(
    ("extends", "told"),
    [("bse.yaml", "Did you mean 'base.yaml'?"), ("[base.yaml]", "one file"), ("loop.yaml", "extends itself")],
)
def test_a_bad_parent_is_refused(refusal, write, extends, told):
    message = refusal(write("loop.yaml", f"extends: {extends}"))
    assert message.startswith("loop.yaml:1: extends: ")
    assert told in message


def test_a_chain_merges_mappings_and_resolves_interpolations_last(write, child):
    child("variables: {sizes: {width: 32}}\noptimizer: {betas: [0.5, 0.6]}")
    recipe = load_recipe(write("below/last.yaml", "extends: ../child.yaml\nmodel: {n_layers: 2}"), ["variables.data=x"])
    assert recipe.model == {"name": "gpt", "d_model": 32, "n_layers": 2}
    assert recipe.optimizer == {"name": "adamw", "lr": 1e-3, "betas": [0.5, 0.6]}
    assert recipe.eval_loader[0].dataset.local == "x"
    assert recipe.save_folder == "runs/last/checkpoints"


def test_a_section_is_replaced_only_if_its_name_changes(child):
    assert load_recipe(child("optimizer: {name: sgd, lr: 1}")).optimizer == {"name": "sgd", "lr": 1}
    assert load_recipe(child("optimizer: {name: adamw}")).optimizer["lr"] == 1e-3
    assert load_recipe("base.yaml", ["optimizer.name=adamw"]).optimizer["lr"] == 1e-3


@pytest.mark.parametrize("order", [1, -1])
def test_options_typed_beside_a_new_name_are_kept_in_either_order(order):
    overrides = ["optimizer.lr=1", "optimizer.name=sgd"][::order]
    assert load_recipe("base.yaml", overrides).optimizer == {"name": "sgd", "lr": 1}


def test_a_later_override_wins():
    recipe = load_recipe("base.yaml", ["loggers.wandb={name: a}", "loggers.wandb.name=b", "seed=1", "seed=2"])
    assert (recipe.loggers, recipe.seed) == ({"wandb": {"name": "b"}}, 2)


def test_null_removes_an_inherited_component_and_adds_a_new_one(child):
    recipe = load_recipe(child("algorithms:\n  gradient_clipping:\ncallbacks:\n  lr_monitor:"))
    assert (recipe.algorithms, recipe.callbacks) == ({}, {"lr_monitor": {}})
    assert load_recipe("base.yaml", ["algorithms.gradient_clipping=null"]).algorithms == {}


@pytest.mark.parametrize("key", ["eval_loader.1.dataset.local", "eval_loader[1].dataset.local"])
def test_an_override_reaches_one_item_of_a_list_and_not_its_alias(child, key):
    path = child("eval_loader:\n- {label: a, dataset: &same {local: x}}\n- {label: b, dataset: *same}")
    assert [loader.dataset.local for loader in load_recipe(path, [f"{key}=y"]).eval_loader] == ["x", "y"]


def test_numbers_may_come_from_the_environment_or_have_an_exponent(monkeypatch):
    monkeypatch.setenv("SEED", "5")
    recipe = load_recipe("base.yaml", ["seed=${oc.env:SEED}", "global_train_batch_size=1e3"])
    assert (recipe.seed, recipe.global_train_batch_size) == (5, 1000)


def test_a_new_variable_is_accepted_if_something_reads_it():
    assert load_recipe("base.yaml", ["variables.tag=a", "run_name=${variables.tag}-1"]).run_dir == "runs/a-1"


def test_a_double_underscore_stands_for_a_dot_unless_a_name_has_one(child):
    path = child("variables: {my__rate: 0.5}\noptimizer: {lr: '${variables.my__rate}'}")
    recipe = load_recipe(path, ["model__n_layers=3", "optimizer__betas__1=0.5", "variables__my__rate=0.25"])
    assert (recipe.model["n_layers"], recipe.optimizer["betas"][1], recipe.optimizer["lr"]) == (3, 0.5, 0.25)
    assert load_recipe(path, ["variables.my__rate=0.125"]).optimizer["lr"] == 0.125
