import cProfile
import json
import resource
import subprocess
import sys

import pytest

from composer_lm.distributed.world import World
from composer_lm.recipe import limits
from composer_lm.recipe.loading import load_recipe
from composer_lm.training.job import Job
from data_tools.common.errors import InputError
from tests import runs


def levels(first, repeated, count):
    """Variables of which each repeats the one before."""
    later = (f"  a{n}: {repeated.replace('N', str(n)).replace('M', str(n - 1))}" for n in range(1, count))
    return "\n".join(["variables:", f"  a0: {first}", *later])


ALIASES = levels("&a0 [x]", f"&aN [{', '.join(['*aM'] * 9)}]", 11)
TOO_LARGE = {
    "aliases": ALIASES,
    "loop": "variables: &a {b: *a}",
    "merges": levels("&a0 {x: 1}", "&aN {<<: [*aM, *aM]}", 30),
    "doubling text": levels("x" * 1000, "${.aM}${.aM}", 60),
    "doubling lists": levels(str([0] * 500), "['${..aM}', '${..aM}']", 25),
    "doubling by a resolver": levels("x" * 10000, "${oc.select:.aM}${oc.select:.aM}", 60),
    "one long interpolation": levels(f"${{oc.env:A,{'a ' * 110_000}}}", "", 1),
    "nesting": f"variables: {'[' * 600}{']' * 600}",
    "bytes": "#" * limits.FILE_BYTES,
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_recipe_that_expands_too_far_is_refused(write, base, refusal, kind):
    assert "the limit of" in refusal(write("big.yaml", f"{TOO_LARGE[kind]}\n{base.partition(chr(10))[2]}"))


def test_a_long_chain_of_recipes_is_refused(write, refusal):
    for number in range(limits.EXTENDS + 2):
        write(f"{number}.yaml", f"extends: {number + 1}.yaml")
    assert "the limit of" in refusal("0.yaml")


@pytest.mark.parametrize(
    "overrides",
    [
        ["variables.data=&a [*a]"],
        [f"variables{'.a' * 2000}=1"],
        ["seed=1"] * (limits.OVERRIDES + 1),
        ["model.n_layers=1e9"],
        ["model.vocab_size='1000000000'"],
        ["model.n_layers=4000", "model.d_model=65536"],
        ["model={name: mpt, ffn_hidden_size: 1000000000}"],
        ["model={name: hf_causal_lm, config_overrides: {text_config: {num_hidden_layers: 1000000000}}}"],
        ["model={name: hf_classifier, hidden_sizes: [1000000000]}"],
        ["max_seq_len=1000000000"],
        ["global_train_batch_size=1000000000"],
        ["train_loader.dataset.epoch_size=1e15"],
        ["train_loader.dataset.streams={a: {local: a, repeat: 1e9}}"],
        ["train_loader.dataset.streams={a: {local: a, choose: 1e15}}"],
    ],
    ids=lambda overrides: overrides[-1][:50],
)
def test_an_override_or_size_over_its_limit_is_refused(refusal, overrides):
    message = refusal("base.yaml", *overrides, build="model")
    assert "the limit of" in message or "less than or equal" in message


def test_an_epoch_may_have_billions_of_rows_but_no_more_than_the_limit(shards, monkeypatch):
    recipe = load_recipe(runs.GPT, runs.tiny(shards, "run", "train_loader.dataset.epoch_size=2e10"))
    assert Job.prepare(recipe, World()).train.rows == 2e10
    monkeypatch.setattr(limits, "EPOCH_ROWS", 10**10)
    with pytest.raises(InputError, match=r"an epoch of .* over the limit"):
        Job.prepare(recipe, World())


def test_the_work_grows_linearly(write, base):
    def cost(count):
        variables = "".join(f"  a{n}: {{b: {n}}}\n" for n in range(count))
        uses = " ".join(f"variables.a{n}.b" for n in range(count))
        write("many.yaml", f"extends: base.yaml\nvariables:\n{variables}run_name: {uses}")
        with cProfile.Profile() as profile:
            load_recipe("many.yaml")
        return sum(entry.callcount for entry in profile.getstats())

    _, small, middle, large = map(cost, (160, 40, 80, 160))  # the first fills the caches
    assert large - middle < 2.05 * (middle - small)


def test_every_verb_refuses_at_once_under_a_cap_and_without_torch(write, base):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)

    commands = [["sweep", write("aliases.yaml", ALIASES)]]
    for arguments in (["aliases.yaml"], [write("loop.yaml", TOO_LARGE["loop"])], ["gpt", "model.n_layers=1000000000"]):
        sweep = {
            "recipe": arguments[0],
            "method": "grid",
            "metric": {"name": "a"},
            "parameters": {"seed": {"value": 1}},
        }
        commands += [[verb, *arguments] for verb in ("train", "plan", "bench")]
        commands.append(["sweep", write(f"sweep{len(commands)}.yaml", json.dumps(sweep)), *arguments[1:]])
    script = f"""
import sys
sys.path.insert(0, {str(runs.ROOT)!r})
from composer_lm.cli import main
assert all(main(command) == 2 for command in {commands!r}) and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = [line for line in done.stderr.splitlines() if not line.startswith("Checking")]
    assert len(errors) == len(commands) and all("the limit of" in error for error in errors)
