"""Real signals to our launcher, to Composer's, and to their ranks."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from composer_lm.distributed.world import train_command
from tests import runs
from tests.faults.victim import SETTINGS, Victim
from tests.processes import GROUP, LAUNCHER, Launch

pytestmark = pytest.mark.faults

DDP = "fsdp_config=null"


@pytest.fixture(scope="module")
def undisturbed(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    runs.train_on_ranks(2, [runs.tiny(shards, "ddp", *SETTINGS, DDP), runs.tiny(shards, "fsdp", *SETTINGS)], folder)
    return folder


def test_ddp_ends_bit_identical_after_sigusr1_a_killed_rank_and_ctrl_c(remote_shards, undisturbed, tmp_path, s3):
    run = Victim(2, remote_shards, tmp_path, DDP, save_folder=f"{s3}/run", command=[*train_command(2), runs.GPT])
    run.preempt(SIGUSR1, LAUNCHER, "after_backward", 6, saves="ba7")
    run.move_to_an_empty_machine()
    run.kill(0, "after_forward", 11)
    run.preempt(SIGINT, GROUP, "eval_start", 15, saves="ba15-before-eval")
    run.finish(like=undisturbed / "ddp", resumed_from=[7, 10, 15])


def test_fsdp_ends_bit_identical_after_sigterm_to_a_rank_and_a_killed_launcher(shards, undisturbed, tmp_path):
    run = Victim(2, shards, tmp_path)
    run.preempt(SIGTERM, 1, "after_forward", 7, saves="ba8")
    run.kill(LAUNCHER, "mid_save", 15)
    assert run.shelf.folders() == {"ba8": True, "ba10": True}
    run.press_ctrl_c_twice("after_forward", 17)
    run.finish(like=undisturbed / "fsdp", resumed_from=[8, 10, 15])


def test_sharded_checkpoints_on_s3_outlive_signals_and_a_cut_upload(remote_shards, undisturbed, tmp_path, s3, proxy):
    run = Victim(2, remote_shards, tmp_path, "fsdp_config.state_dict_type=sharded", save_folder=f"{s3}/run")
    run.preempt(SIGTERM, GROUP, "batch_start", 7, saves="ba8")
    run.kill_during_upload(1, proxy, "__1_0.distcp")
    assert run.shelf.complete() == ["ba5", "ba8"]
    run.preempt(SIGUSR1, 1, "after_backward", 11, saves="ba12")
    run.move_to_an_empty_machine()
    run.finish(like=undisturbed / "fsdp", resumed_from=[8, 8, 12])


def test_a_ddp_resume_on_three_ranks_is_bit_identical(shards, tmp_path):
    """A sum of two gradients is the same in either order, so it takes three ranks to show a change of order."""
    settings = [DDP, "model.dropout=0.1", "global_train_batch_size=9"]
    first = runs.tiny(shards, "undisturbed", *settings)
    second = runs.tiny(shards, "resumed", *settings, "load_path=undisturbed", "load_which=5")
    runs.train_on_ranks(3, [first, second], tmp_path)
    assert runs.summary(tmp_path / "resumed")["resumed_from"] == [5]
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "undisturbed")


@pytest.mark.parametrize("command", [None, [*train_command(2), runs.GPT]], ids=["composer", "ours"])
def test_a_wrong_key_under_the_launcher_is_told_once_with_status_2(shards, tmp_path, command):
    with Launch(2, runs.tiny(shards, "run", "max_duraton=5ba"), tmp_path, command) as launch:
        assert launch.wait() == 2
        assert launch.output.count("Did you mean 'max_duration'?") == 1
        assert "Traceback" not in launch.output
