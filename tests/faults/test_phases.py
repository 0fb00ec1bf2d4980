"""Three phases, a skip by hand and a rewind, on two ranks that are killed at random."""

import random
import signal
import time
from contextlib import suppress

import pytest

from composer_lm.distributed.world import train_command
from tests import runs, spikes
from tests.processes import GROUP, Launch

pytestmark = pytest.mark.faults

PHASES = [
    {"start": "6ba", "global_train_batch_size": 12, "scale_lr": True},
    {"start": "14ba", "streams": {"text": 1, "planted": 2}},
    {"start": "36ba", "streams": {"text": 0}, "global_train_batch_size": 7},
]


def last_step(run_dir):
    with suppress(FileNotFoundError, ValueError, IndexError):
        return runs.rows(run_dir)[-1]["step"]
    return 0


def test_phases_and_a_rewind_end_bit_identical_after_random_kills(tmp_path):
    text, planted = spikes.write_planted(tmp_path / "text", ()), spikes.write_planted(tmp_path / "planted", {16, 17})
    streams = {"text": {"local": text, "proportion": 1}, "planted": {"local": planted, "proportion": 0}}
    settings = [*spikes.SETTINGS, f"train_loader.dataset.streams={streams}", f"phases={PHASES}", spikes.REWIND]
    settings += ["skip_batches=[[9, 10]]", "algorithms.skip_step.window=64", "model.dropout=0.1", "max_duration=48ba"]
    settings += ["save_interval=3ba", "save_num_checkpoints_to_keep=1", "train_loader.num_workers=1"]
    runs.train_on_ranks(2, [runs.tiny(text, "undisturbed", *settings)], tmp_path)
    (rewind,) = runs.summary(tmp_path / "undisturbed")["rewinds"]

    def launch():
        return Launch(2, runs.tiny(text, "run", *settings), tmp_path, [*train_command(2), runs.GPT])

    dice = random.Random(0)
    for step in [dice.randrange(4, 20), "Going back", rewind["step"] + dice.randrange(1, 9)]:
        with launch() as running:
            if isinstance(step, str):
                assert running.wait_for(lambda words=step: words in running.output), running.output
            else:
                assert running.wait_for(lambda step=step: last_step(tmp_path / "run") >= step), running.output
            time.sleep(dice.uniform(0, 0.1))
            running.send(signal.SIGKILL, dice.choice([GROUP, 0, 1]))
            assert running.wait() != 0
    with launch() as running:
        assert running.wait() == 0, running.output
    runs.assert_same_run(tmp_path / "run", tmp_path / "undisturbed")
    assert runs.summary(tmp_path / "run")["rewinds"] == [rewind]
