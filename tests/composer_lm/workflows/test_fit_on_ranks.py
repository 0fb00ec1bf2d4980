"""Real ranks, against one process."""

import json

import pytest
import torch

from composer_lm.workflows.evaluate import evaluate
from composer_lm.workflows.merge import merge
from tests import benchmark_files, runs, spikes
from tests.composer_lm.tasks.test_own_tasks import CODE, OWN

# Adam would hide a gradient that is wrong by a constant factor. The last batch of an epoch is short.
COMMON = ["optimizer={name: sgd, lr: 0.1, momentum: 0.9}", "train_loader.drop_last=false", "model.tie_embeddings=true"]
STRATEGIES = {
    "ddp": ["fsdp_config=null"],
    "ddp-microbatches": ["fsdp_config.sharding_strategy=NO_SHARD", "device_train_microbatch_size=3"],
    "full-shard": [],
    "full-shard-microbatches": ["device_train_microbatch_size=1", "train_loader.num_workers=1"],
    "recomputed": ["fsdp_config.activation_checkpointing=true", "fsdp_config.state_dict_type=sharded"],
    "shard-grad-op": ["fsdp_config.sharding_strategy=SHARD_GRAD_OP"],
    "hybrid": ["fsdp_config.sharding_strategy=HYBRID_SHARD"],
    "hybrid-replicated": [
        "fsdp_config.sharding_strategy=HYBRID_SHARD",
        "fsdp_config.data_parallel_shard_degree=1",
        "fsdp_config.state_dict_type=sharded",
    ],
}
VARIATIONS = {
    "adamw": ["optimizer={name: adamw, lr: 0.002}"],
    "decoupled-adamw": ["optimizer={name: decoupled_adamw, lr: 0.002}"],
    "uneven-batch": ["global_train_batch_size=5"],
    "clipped-by-value": ["algorithms.gradient_clipping={clipping_type: value, clipping_threshold: 0.01}"],
    "averaged": ["algorithms.ema.half_life=2ba", "fsdp_config.sharding_strategy=SHARD_GRAD_OP"],
    "own-task": [*OWN, "algorithms.ema.half_life=2ba", "save_best.monitor=word/likelihood"],
    "auxiliary-loss": [CODE, "model.name=shrinking", "train_loader.drop_last=true", "max_duration=3ba"],
    "scaled": ["optimizer={name: muon}", "model.base_width=16", "model.base_layers=1", "max_duration=3ba"],
    "monitored": ["callbacks.optimizer_monitor={}"],
}
BENCHMARKED = ("ddp", "recomputed")


def spiking(folder):
    """`skip_step` passes over the first of several batches of garbage, and leaves the next to `rewind`."""
    streams = {name: {"local": str(folder / name / "shards"), "proportion": 1} for name in ("text", "planted")}
    settings = [f"train_loader.dataset.streams={streams}", "phases=[{start: 2ba, global_train_batch_size: 16}]"]
    settings += [
        "optimizer={name: sgd, lr: 0.5}",
        "max_duration=30ba",
        "eval_interval=null",
        "task={name: causal_lm, z_loss: 1e-3}",
    ]
    return [*spikes.SETTINGS, *settings, spikes.SKIP_STEP, spikes.REWIND, "callbacks.rewind.min_rise=0.1"]


@pytest.fixture(scope="module")
def on_two_ranks(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = STRATEGIES | VARIATIONS
    planned = [runs.tiny(shards, name, *COMMON, *extra) for name, extra in settings.items()]
    spikes.write_planted(folder / "text", ())
    planted = spikes.write_planted(folder / "planted", {20, 21, 22, 34})
    for strategy in ("NO_SHARD", "FULL_SHARD"):
        planned.append(runs.tiny(planted, strategy, *spiking(folder), f"fsdp_config.sharding_strategy={strategy}"))
    tasks = f"icl_tasks={benchmark_files.write(folder, 'choice', 'answer', count=5)}"
    for name in BENCHMARKED:
        settings = [tasks, "algorithms.ema.half_life=2ba", "device_eval_batch_size=1", "eval_interval=null"]
        planned.append(runs.tiny(shards, f"benchmarked-{name}", *STRATEGIES[name], *settings, "save_best.keep=0"))
    runs.train_on_ranks(2, planned, folder)
    return folder


@pytest.mark.parametrize("name", BENCHMARKED)
def test_benchmarks_on_two_ranks_equal_evals_of_the_checkpoint(on_two_ranks, name):
    run, tasks = on_two_ranks / f"benchmarked-{name}", [str(on_two_ranks / f"{t}.jsonl") for t in ("choice", "answer")]
    (scores,) = evaluate(str(run), tasks=tasks)
    assert {key: runs.summary(run)["metrics"][key] for key in scores} == pytest.approx(scores, abs=1e-5)


def test_sharded_checkpoints_merge(on_two_ranks):
    run = on_two_ranks / "benchmarked-recomputed"
    merge([str(run)], "merged", which="all")
    earlier, later = runs.weights(run, "5"), runs.weights(run, "10")
    torch.testing.assert_close(runs.weights("merged", None), {n: (earlier[n] + later[n]) / 2 for n in later})


@pytest.mark.parametrize("name", [*STRATEGIES, *VARIATIONS])
def test_two_ranks_agree_with_one_process(shards, on_two_ranks, name):
    runs.train(shards, "one", *COMMON, *VARIATIONS.get(name, []))
    for one, two in zip(runs.results("one"), runs.results(on_two_ranks / name), strict=True):
        assert two == pytest.approx(one, abs=1e-5, rel=1e-5)
    torch.testing.assert_close(runs.weights(on_two_ranks / name), runs.weights("one"), atol=1e-5, rtol=0)
    assert runs.summary(on_two_ranks / name)["tokens"] == runs.summary("one")["tokens"]


@pytest.mark.parametrize(
    ("name", "share"), [("ddp", 1), ("full-shard", 0.5), ("hybrid", 0.5), ("hybrid-replicated", 1)]
)
def test_rank_0_holds_its_share_of_the_parameters(on_two_ranks, name, share):
    summary = runs.summary(on_two_ranks / name)
    assert summary["parameters_on_rank_0"] / summary["parameters"] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("strategy", ["NO_SHARD", "FULL_SHARD"])
def test_two_ranks_mix_skip_and_rewind_as_one_process_does(on_two_ranks, strategy):
    runs.train(str(on_two_ranks / "planted/shards"), "one", *spiking(on_two_ranks))
    for one, two in zip(runs.results("one"), runs.results(on_two_ranks / strategy), strict=True):
        assert two == pytest.approx(one, rel=1e-2)  # training on the garbage amplifies the rounding
    assert runs.summary(on_two_ranks / strategy)["rewinds"] == runs.summary("one")["rewinds"] != []
    assert any(runs.series(on_two_ranks / strategy, "train/skipped"))


def test_runs_in_one_process_leave_no_threads_or_sockets_behind(on_two_ranks):
    left = json.loads((on_two_ranks / "left-by-rank-0.json").read_text())
    first, *later = left[len(STRATEGIES) - 1 :]  # from the first run with a hybrid mesh, whose groups are kept too
    assert {each["sockets"] for each in later} == {first["sockets"]}
    assert later[-1]["threads"] < first["threads"] + len(later) / 2  # the libraries start a few of their own, once
