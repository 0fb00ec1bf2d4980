"""Mixtures of experts: the balancing loss, their FLOPs, Muon, and ranks that use different experts."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from composer_lm.checkpoints.record import Record
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.loading.trained import load_model
from composer_lm.models.network import IGNORE
from composer_lm.optim.muon import Muon, newton_schulz
from data_tools.pipeline import convert
from tests import bases, runs
from tests.conformance.tiny_models import write_tiny

IDS = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))
SMALL = ["model.config_overrides.hidden_size=32", "model.config_overrides.intermediate_size=32"]
RECIPE = runs.ROOT / "recipes/moe.yaml"


def test_padding_does_not_count_in_the_balance(tmp_path):
    write_tiny("mixtral", tmp_path)
    network, plain = load_model(str(tmp_path)).network, AutoModelForCausalLM.from_pretrained(tmp_path)
    is_real = torch.arange(16) < torch.tensor([[16], [5]])
    network(IDS, F.pad(IDS.masked_fill(~is_real, IGNORE)[:, 1:], (0, 1), value=IGNORE))
    expected = plain.config.router_aux_loss_coef * plain(IDS, attention_mask=is_real.long()).aux_loss
    assert_close(network.auxiliary_losses(), {"load_balancing": expected})
    network(IDS, torch.full_like(IDS, IGNORE))
    assert network.auxiliary_losses()["load_balancing"].isfinite()


def test_the_shipped_recipe_trains_on_the_balancing_loss_and_keeps_it_out_of_the_loss(shards, caplog):
    kept = [override for override in runs.tiny(shards, "unused") if not override.startswith("model.")]
    for name, weight in (("none", 0), ("some", 5)):
        settings = [f"run_dir={name}", "max_duration=3ba", f"model.config_overrides.router_aux_loss_coef={weight}"]
        runs.fit(RECIPE, [*kept, *SMALL, "model.config_overrides.num_hidden_layers=1", *settings])
    none, some = (runs.series(name, "train/loss") for name in ("none", "some"))
    assert none[0] == some[0] and none[-1] != some[-1]
    assert runs.series("some", "train/aux_loss")[0] == pytest.approx(5 * 2, rel=0.2)  # 2 when the load is even
    lines = {line.split()[0]: line for line in caplog.messages if " trains " in line}
    assert "experts" in lines["Muon"] and "embed_tokens" in lines["AdamW"] and "experts" not in lines["AdamW"]


def test_a_mixture_without_a_balancing_loss_gets_a_warning(base, shards, caplog):
    bases.adapt(base("mixtral"), shards, "run", "max_duration=1ba")
    assert "output_router_logits=true" in caplog.text and not runs.series("run", "train/aux_loss")


def test_a_pretrained_mixture_with_few_tokens_for_each_expert_resumes_exactly(shards, tmp_path):
    base = bases.write_base(tmp_path / "base", "mixtral", shards, num_local_experts=48, num_experts_per_tok=1)
    few = ["global_train_batch_size=1", "eval_loader=null", "eval_interval=null", "scheduler={name: constant}"]
    for name, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        bases.adapt(base, shards, name, *few, f"max_duration={steps}ba")
    runs.assert_same_run("whole", "resumed")


def test_a_run_that_began_without_the_balancing_loss_goes_on_without_it(base, shards, caplog):
    balanced = ["model.config_overrides.output_router_logits=true", "scheduler={name: constant}"]
    bases.adapt(base("mixtral"), shards, "run", *balanced, "max_duration=1ba")
    record = Path("run/checkpoints/ba1/record.json")
    record.write_bytes(replace(Record.decode(record.read_bytes()), format_version=3).encode())
    for steps in (2, 3):
        bases.adapt(base("mixtral"), shards, "run", *balanced, f"max_duration={steps}ba")
    assert len(runs.series("run", "train/aux_loss")) == 1 and "earlier release began" in caplog.text


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe"])  # with a module for each expert, and with stacks
def test_flops_count_the_experts_that_a_token_goes_to(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": 8, "num_experts_per_tok": 2}
    options = {"vocab_size": 100, "max_seq_len": 16, "pretrained": False, "config_overrides": sizes}
    with torch.device("cpu"):
        network = HFCausalConfig(model_type=kind, **options).build()
    attention, router, experts, head = 4 * 32 * 32, 8 * 32, 2 * 3 * 32 * 48, 100 * 32
    assert network.flops_per_token(16) == 6 * (attention + router + experts + head) + 12 * 32 * 16


@pytest.mark.parametrize("takes_stacks", [True, False])
def test_muon_orthogonalises_each_matrix_of_a_stack(tmp_path, takes_stacks):
    write_tiny("granitemoe", tmp_path)
    model = torch.nn.ModuleDict({"network": load_model(str(tmp_path)).network})
    stack = next(parameter for parameter in model.parameters() if parameter.ndim == 3)
    before, stack.grad = stack.detach().clone(), torch.randn_like(stack)
    Muon([{"params": [stack]}], model, lr=0.1, stacked_matrices=takes_stacks).step()
    scale = max(1, stack.size(1) / stack.size(2)) ** 0.5
    each = torch.cat([newton_schulz(gradient[None]) for gradient in stack.grad])
    assert_close(before - stack, 0.1 * scale * each if takes_stacks else 0.05 * stack.grad.sign(), atol=1e-4, rtol=0)


# One row a microbatch, of one repeated byte, so that the ranks go to different experts and some go to none.
SPARSE = ["global_train_batch_size=4", "device_train_microbatch_size=1", "max_duration=4ba", "save_interval=2ba"]
SPARSE += ["model.config_overrides.output_router_logits=true", "scheduler={name: constant}"]
SGD = "optimizer={name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 0.1}"
ON_RANKS = {
    "full-shard": ("mixtral", [SGD, "fsdp_config.activation_checkpointing=true"]),
    "shard-grad-op": ("mixtral", [SGD, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"]),
    "hybrid": ("mixtral", [SGD, "fsdp_config={sharding_strategy: HYBRID_SHARD, data_parallel_shard_degree: 1}"]),
    "ddp": ("mixtral", [SGD, "fsdp_config=null"]),
    "stacks": ("granitemoe", ["optimizer={name: muon, lr: 0.002, adamw_lr: 0}"]),
    "sharded-state": ("mixtral", ["fsdp_config.state_dict_type=sharded"]),
}


@pytest.fixture(scope="module")
def ranks(base, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    (folder / "text.txt").write_text("".join(letter * 32 for letter in "abcdefghijklmnopq"))
    convert([str(folder / "text.txt")], str(folder / "shards"), tokenizer="bytes", seq_len=32, val_fraction=0)

    def settings(name, run_dir, *more):
        data = shards if name == "stacks" else str(folder / "shards")  # Muon would blow up the rounding of such rows
        return bases.adapting(base(ON_RANKS[name][0]), data, run_dir, *SPARSE, *ON_RANKS[name][1], *more)

    resumed = [settings("sharded-state", "resumed", f"max_duration={steps}ba") for steps in (2, 4)]
    runs.train_on_ranks(2, [*(settings(name, name) for name in ON_RANKS), *resumed], folder)
    return folder, settings


@pytest.mark.faults
@pytest.mark.parametrize("name", list(ON_RANKS)[:-1])
def test_ranks_that_use_different_experts_agree_with_one_process(ranks, name):
    folder, settings = ranks
    runs.fit(runs.GPT, settings(name, "one"))
    for metric in ("train/loss", "train/aux_loss"):
        assert runs.series(folder / name, metric) == pytest.approx(runs.series("one", metric), abs=1e-5)
    assert_close(runs.weights(folder / name), runs.weights("one"), atol=1e-5, rtol=0)


@pytest.mark.faults
def test_a_run_with_experts_that_no_token_has_reached_resumes_exactly(ranks):
    runs.assert_same_run(ranks[0] / "sharded-state", ranks[0] / "resumed")
