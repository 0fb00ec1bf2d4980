"""A coordinate check: a few steps must change a model's activations as much at any width and depth."""

import pytest
import torch
from torch.testing import assert_close

from composer_lm.distributed.world import World
from composer_lm.recipe.loading import load_recipe
from composer_lm.training.components import build_optimizer
from composer_lm.training.job import Job
from data_tools.common.errors import InputError
from tests import runs
from tests.composer_lm.models import tiny

IDS = torch.tensor(list(runs.TEXT[:66].encode())).view(2, 33)
RULES = {"adamw": "optimizer={name: adamw, lr: 0.003}", "muon": "optimizer={name: muon, lr: 0.01}"}
SCALED = ["model.base_width=32", "model.base_layers=2"]


def built(shards, width, layers, *overrides):
    sizes = [f"model.d_model={width}", f"model.n_heads={width // 16}", f"model.n_layers={layers}", "model.mlp=relu2"]
    job = Job.prepare(load_recipe(runs.GPT, runs.tiny(shards, "run", *sizes, *overrides)), World())
    torch.manual_seed(0)
    network = job.recipe.component("model").build(job.clock, **job.model_options).build()
    return network, build_optimizer(job, torch.nn.ModuleDict({"network": network}))


def changes(network, optimizer):
    """The root mean square of what three steps do to the residual stream and to the logits."""
    seen = []
    network.blocks[-1].register_forward_hook(lambda block, inputs, output: seen.append(output.detach()))
    before = network.logits(IDS[:, :-1]).detach()
    for _ in range(3):
        network(IDS[:, :-1], IDS[:, 1:]).nll.div(64).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = network.logits(IDS[:, :-1]).detach()
    return torch.stack([change.square().mean().sqrt() for change in (seen[-1] - seen[0], after - before)])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("width", "layers"), [(256, 2), (32, 16)])
def test_activations_change_alike_at_eight_times_the_width_or_depth(shards, rule, width, layers):
    small = changes(*built(shards, 32, 2, RULES[rule]))
    scaled, plain = (changes(*built(shards, width, layers, RULES[rule], *each)) / small for each in (SCALED, []))
    assert scaled.min() > 1 / 1.6 and scaled.max() < 1.6
    assert plain.max() > 2


def test_the_settings_follow_the_published_rules(shards):
    for rule, expected in (("adamw", (0.003 / 4, 0.1 * 4)), ("muon", (0.01, 0.1 / 4))):
        network, optimizer = built(shards, 128, 6, RULES[rule], "optimizer.weight_decay=0.1", *SCALED)
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        hidden, head = groups[network.blocks[0].mlp.up.weight], groups[network.head.weight]
        assert (hidden["lr"], hidden["weight_decay"]) == pytest.approx(expected)
        assert (head["weight_decay"], head["eps"] * 4, hidden["eps"] * 12) == pytest.approx((0.1, 1e-8, 1e-8))
        assert network.blocks[0].mlp.up.weight.std().item() == pytest.approx(0.01, rel=0.02)
    with pytest.raises(InputError, match="cannot be scaled"):
        built(shards, 64, 2, "optimizer={name: sgd, lr: 0.1}", *SCALED)


def test_weights_are_not_loaded_under_another_base_size(shards, finished):
    with pytest.raises(InputError, match=r"base_width: .* Set it to 32"):
        runs.train(shards, "run", "model.base_width=8", f"load_path={finished}", "load_weights_only=true")


@pytest.mark.parametrize("mix", tiny.MIXES)
def test_a_scaled_model_exports_with_its_logits(mix):
    network = tiny.model(base_width=8, base_layers=3, **tiny.MIXES[mix])
    assert_close(network.to_hf()(tiny.tokens()).logits, network.logits(tiny.tokens()), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(network.logits(tiny.tokens()), tiny.model(**tiny.MIXES[mix]).logits(tiny.tokens()))
