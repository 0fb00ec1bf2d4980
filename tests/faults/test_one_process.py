"""Real signals to one real process and its loader's workers."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from tests import runs
from tests.faults.victim import SETTINGS, Victim
from tests.processes import GROUP

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def undisturbed(shards, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("undisturbed")
    runs.train(shards, run_dir, *SETTINGS)
    return run_dir


def test_three_kills_leave_two_checkpoints_and_the_run_ends_bit_identical(shards, undisturbed, tmp_path):
    run = Victim(1, shards, tmp_path)
    run.kill(0, "after_backward", 6)
    run.kill(GROUP, "mid_save", 15)
    assert run.shelf.folders() == {"ba5": True, "ba10": True}
    run.kill(0, "eval_batch_start", 20)
    assert run.shelf.folders() == {"ba10": True, "ba15": True}
    run.finish(like=undisturbed, resumed_from=[5, 10, 15])


def test_signals_save_to_s3_but_a_kill_or_a_second_ctrl_c_does_not(remote_shards, undisturbed, tmp_path, s3, proxy):
    run = Victim(1, remote_shards, tmp_path, save_folder=f"{s3}/run")
    run.preempt(SIGINT, GROUP, "after_backward", 6, saves="ba7")
    run.move_to_an_empty_machine()
    run.kill_during_upload(0, proxy, "ba10/record.json")
    assert run.shelf.folders() == {"ba5": True, "ba7": True, "ba10": False}
    run.preempt(SIGUSR1, 0, "batch_start", 8, saves="ba9")
    run.preempt(SIGTERM, GROUP, "batch_start", 11, saves="ba12")
    run.press_ctrl_c_twice("after_backward", 13)
    run.finish(like=undisturbed, resumed_from=[7, 7, 9, 12, 12])
