"""DPO and GRPO on real ranks, and under real signals."""

from signal import SIGTERM

import pytest

from composer_lm.workflows.score import score
from tests import bases, runs
from tests import post_training as tiny
from tests.faults.victim import SETTINGS, TRIPWIRE, Victim
from tests.processes import GROUP, LAUNCHER

pytestmark = pytest.mark.faults

# Adam would hide a gradient that is wrong by a constant factor. The last batch of an epoch leaves a rank without rows.
COMMON = [*tiny.SGD, tiny.REWARDS, "train_loader.drop_last=false", "max_duration=1ep", "optimizer.lr=0.02"]
STRATEGIES = {
    "ddp": ["fsdp_config=null", "device_train_microbatch_size=3"],
    "full-shard": ["fsdp_config.activation_checkpointing=true", "fsdp_config.state_dict_type=sharded"],
    "shard-grad-op": ["fsdp_config.sharding_strategy=SHARD_GRAD_OP", "device_train_microbatch_size=2"],
}
WITH_TRIPWIRE = TRIPWIRE[0].replace("]", f", {tiny.REWARDS.partition('[')[2]}")


@pytest.fixture(scope="module", params=["dpo", "grpo"])
def task(request):
    return {"dpo": (tiny.DPO, tiny.preferences), "grpo": (tiny.GRPO, tiny.problems)}[request.param]


def test_two_ranks_train_as_one_does(task, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, data = [*COMMON, *task[0]], tiny.write(tmp_path, task[1], 25)  # whose rows hold unequally many problems
    base = bases.write_base(tmp_path / "base", "llama", shards)
    lora = [*settings, "model.peft_config={r: 2}", "fsdp_config.activation_checkpointing=true"]
    planned = {name: runs.tiny(data, name, *settings, *extra) for name, extra in STRATEGIES.items()}
    runs.train_on_ranks(2, [*planned.values(), bases.adapting(base, data, "lora", *lora)], tmp_path)
    runs.train(data, "alone", *settings)
    bases.adapt(base, data, "lora-alone", *lora)
    for name, alone in (*((name, "alone") for name in STRATEGIES), ("lora", "lora-alone")):
        tiny.assert_close_runs(name, alone)
    logged = {name: value for name, value in runs.rows("alone")[-1].items() if name.startswith("val/")}
    assert score("full-shard", data, which="last") == pytest.approx(logged, abs=1e-4)


def test_it_ends_bit_identical_after_kills(task, tmp_path, s3):
    data = tiny.write(tmp_path, task[1], no_packing=True)
    settings = [*task[0], WITH_TRIPWIRE, "fsdp_config.state_dict_type=sharded", "save_best.keep=0"]
    runs.train_on_ranks(2, [runs.tiny(data, "undisturbed", *SETTINGS, *settings)], tmp_path)
    run = Victim(2, data, tmp_path, *settings, save_folder=f"{s3}/run")
    run.kill(1, "after_forward", 7)
    run.move_to_an_empty_machine()
    run.preempt(SIGTERM, GROUP, "eval_start", 15, saves="ba15-before-eval")
    run.kill(LAUNCHER, "after_backward", 21)
    run.finish(like=tmp_path / "undisturbed", resumed_from=[5, 15, 20])
