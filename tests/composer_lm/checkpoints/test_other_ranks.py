"""Going on from a checkpoint with another number of ranks, or another strategy."""

from pathlib import Path

import pytest
import torch

from composer_lm.checkpoints.state_io import files_for_shards
from tests import bases, runs

pytestmark = pytest.mark.faults

# Each leg lengthens the run, which a constant rate does not notice. Adam would hide a gradient of the wrong scale.
COMMON = [
    "scheduler.name=constant",
    "optimizer={name: sgd, lr: 0.02, momentum: 0.9}",
    "algorithms.ema.half_life=4ba",
    f"code_paths=[{Path(__file__).with_name('diary.py')}]",
    "callbacks.diary={}",
    "save_num_checkpoints_to_keep=-1",
]
FULL, SHARDED, DDP = "fsdp_config.state_dict_type=full", "fsdp_config.state_dict_type=sharded", "fsdp_config=null"
STRATEGIES = {"ddp": DDP, "gathered": "fsdp_config={sharding_strategy: SHARD_GRAD_OP, state_dict_type: sharded}"}
IN_PARTS = [
    "device_train_microbatch_size=1",
    f"code_paths=[{Path(__file__).with_name('counting.py')}]",
    "max_duration=4ba",
]
LORA = "model.peft_config={peft_type: LORA, r: 2, lora_dropout: 0}"


@pytest.fixture(scope="module")
def folder(base, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("legs")

    def leg(name, steps, *overrides):
        return runs.tiny(shards, folder / name, *COMMON, f"max_duration={steps}ba", *overrides)

    to_ddp = [leg("to-ddp", 5, SHARDED), leg("to-ddp", 10, DDP), leg("to-ddp", 15, SHARDED)]
    stopped = [
        runs.tiny(shards, folder / name, *IN_PARTS, strategy, f"callbacks.counting.last_rank_stops_after={step}")
        for kind, strategy in STRATEGIES.items()
        for name, step in ((kind, -1), (f"{kind}-stopped", 2), (f"{kind}-stopped", -1))
    ]

    def lora(name, steps, strategy):
        return bases.adapting(base("llama"), shards, folder / name, *COMMON, LORA, strategy, f"max_duration={steps}ba")

    adapted = [lora("lora-sharded", 5, SHARDED), lora("lora-full", 5, FULL)]
    runs.train_on_ranks(2, [leg("full", 5, FULL), leg("sharded", 5, SHARDED), *to_ddp, *stopped, *adapted], folder)
    for overrides in (lora("lora-sharded", 10, FULL), lora("lora-full", 10, FULL), lora("lora-one", 15, FULL)):
        runs.fit(runs.GPT, overrides)
    for overrides in (leg("full", 10, FULL), leg("sharded", 10, SHARDED), leg("one", 15)):
        runs.fit(runs.GPT, overrides)
    adapted = [lora("lora-sharded", 15, FULL), lora("lora-full", 15, SHARDED)]
    runs.train_on_ranks(2, [leg("full", 15, FULL), leg("sharded", 15, SHARDED), *adapted], folder)
    return folder


def assert_like_one_process(run_dir, files):
    one = run_dir.with_name("one")
    assert runs.summary(run_dir)["resumed_from"] == [5, 10]
    assert len(list(run_dir.glob(f"checkpoints/ba5/{files}"))) == 1
    assert runs.series(run_dir, "diary/checksum") == runs.series(one, "diary/checksum") != []
    for row, expected in zip(runs.results(run_dir), runs.results(one), strict=True):
        assert row == pytest.approx(expected, abs=1e-5, rel=1e-5)
    torch.testing.assert_close(runs.weights(run_dir), runs.weights(one), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "files"), [("full", "state.pt"), ("sharded", "*/.metadata")])
def test_two_ranks_then_one_then_two_agree_with_one_process(folder, kind, files):
    assert_like_one_process(folder / kind, files)


def test_a_sharded_checkpoint_goes_on_under_ddp_with_its_average_and_nested_callback_state(folder):
    assert_like_one_process(folder / "to-ddp", "*/.metadata")


@pytest.mark.parametrize("kind", STRATEGIES)
def test_a_signal_to_one_rank_makes_both_abandon_the_step(folder, kind):
    assert runs.summary(folder / f"{kind}-stopped")["resumed_from"] == [2]
    runs.assert_same_run(folder / f"{kind}-stopped", folder / kind)


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_frozen_weights_are_stored_once_under_changing_ranks(folder, kind):
    assert len(list((folder / f"lora-{kind}").glob("checkpoints/shared/*/frozen"))) == 1
    torch.testing.assert_close(
        runs.weights(folder / f"lora-{kind}"), runs.weights(folder / "lora-one"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("shards_held", "degree", "files"),
    [({0}, 2, "0"), ({1}, 2, "1"), ({2, 3}, 4, "1"), ({1}, 3, "01"), ({0}, 1, "01")],
)
def test_a_node_needs_only_the_files_that_overlap_its_shards(folder, shards_held, degree, files):
    (saved,) = folder.glob("sharded/checkpoints/ba5/ep*")
    needed = files_for_shards(shards_held, degree, saved)
    assert needed == {"__0_whole_0.distcp", *(f"__{rank}_0.distcp" for rank in files)}
