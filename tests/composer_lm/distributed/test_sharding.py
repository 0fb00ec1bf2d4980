"""Compiling, pure bf16, meta initialisation, offload and late reduction on two real ranks."""

from pathlib import Path

import pytest
import torch

from tests import runs

pytestmark = pytest.mark.faults

# Adam would hide a gradient that is wrong by a constant factor.
COMMON = [
    "optimizer={name: sgd, lr: 0.1, momentum: 0.9}",
    "scheduler={name: constant}",
    "device_train_microbatch_size=2",
    "max_duration=4ba",
    "eval_interval=2ba",
]
COUNTED = [f"code_paths=[{Path(__file__).with_name('exchanges.py')}]", "callbacks.exchanges={}"]
COMPILED = "compile_config={backend: eager, fullgraph: true}"
META = "fsdp_config.init_device=meta"
RECOMPUTED = "fsdp_config.activation_checkpointing=true"
LIKE_ONE_PROCESS = {
    "ddp": [*COUNTED, COMPILED, "fsdp_config=null"],
    "full-shard": [*COUNTED, COMPILED, RECOMPUTED],
    "shard-grad-op": [*COUNTED, RECOMPUTED, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"],
    "hybrid": [*COUNTED, "fsdp_config={sharding_strategy: HYBRID_SHARD, data_parallel_shard_degree: 1}"],
    "own-hook": [COUNTED[0], "callbacks.own_hook={}", "fsdp_config=null", "device_train_microbatch_size=auto"],
    "offloaded": ["fsdp_config.cpu_offload=true"],
}
OTHERS = [
    ("meta", [META, RECOMPUTED]),
    ("meta-resumed", [META, RECOMPUTED, "fsdp_config.state_dict_type=sharded", "max_duration=2ba"]),
    ("meta-resumed", [META, RECOMPUTED]),
    ("meta-loaded", [META, RECOMPUTED, "load_path=meta", "load_weights_only=true", "optimizer.lr=0"]),
    ("bf16", [META, "precision=bf16", "max_duration=2ba", "fsdp_config.state_dict_type=sharded"]),
    ("bf16", [META, "precision=bf16"]),
]


@pytest.fixture(scope="module")
def ranks(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = [*LIKE_ONE_PROCESS.items(), *OTHERS]
    runs.train_on_ranks(2, [runs.tiny(shards, name, *COMMON, *extra) for name, extra in settings], folder)
    return folder


@pytest.mark.parametrize("name", [*LIKE_ONE_PROCESS, "meta"])
def test_two_ranks_agree_with_one_process(shards, ranks, name):
    runs.train(shards, "one", *COMMON, *([META] if name == "meta" else []))
    torch.testing.assert_close(runs.weights(ranks / name), runs.weights("one"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "collective", "passes"),
    [
        ("ddp", "all_reduces", 1),
        ("hybrid", "all_reduces", 1),
        ("shard-grad-op", "scatters", 1),
        ("full-shard", "scatters", 2),
    ],
)
def test_gradients_travel_once_a_step_where_the_strategy_allows(ranks, name, collective, passes):
    assert runs.series(ranks / name, "time/passes") == [2] * 4
    assert runs.series(ranks / name, f"time/{collective}") == [passes] * 4


@pytest.mark.parametrize("name", ["ddp", "full-shard"])
def test_nothing_is_compiled_after_the_first_step(ranks, name):
    first, *later = runs.series(ranks / name, "time/graphs")
    assert 0 < first <= 5
    assert later == [first] * 3


def test_a_model_built_on_meta_resumes_exactly_and_takes_loaded_weights(ranks):
    for name in ("meta-resumed", "meta-loaded"):
        torch.testing.assert_close(runs.weights(ranks / name), runs.weights(ranks / "meta"), atol=0, rtol=0)


def test_pure_bf16_stays_bf16_when_sharded_and_starts_as_on_one_process(shards, ranks):
    runs.train(shards, "one", *COMMON, META, "precision=bf16", "max_duration=1ba")
    assert runs.series("one", "train/loss") == pytest.approx(runs.series(ranks / "bf16", "train/loss")[:1], abs=1e-5)
    assert {weight.dtype for weight in runs.weights(ranks / "bf16").values()} == {torch.bfloat16}
    losses = runs.series(ranks / "meta", "train/loss")
    assert runs.series(ranks / "bf16", "train/loss") == pytest.approx(losses, abs=0.02)
