"""The launcher as a real process, over ranks that only act a part. tests/faults has it over real ones."""

import sys
from contextlib import contextmanager
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from composer_lm.cli import main
from tests import runs
from tests.processes import GROUP, LAUNCHER, Launch

COMMAND = [sys.executable, str(Path(__file__).with_name("stand_in_rank.py")), "launch"]


@contextmanager
def started(*parts, under_nohup=False):
    with Launch(2, parts, Path(), COMMAND, PYTHONPATH=str(runs.ROOT), UNDER_NOHUP="1" * under_nohup) as launch:
        assert launch.wait_for(lambda: Path("ready0").exists() and Path("ready1").exists()), launch.output
        yield launch


@pytest.mark.faults
@pytest.mark.parametrize(
    ("number", "target"),
    [(SIGTERM, LAUNCHER), (SIGUSR1, LAUNCHER), (SIGINT, LAUNCHER), (SIGINT, GROUP), (SIGHUP, GROUP)],
)
def test_a_signal_reaches_every_rank_once_and_the_slowest_save_is_awaited(number, target):
    with started("save slowly", "save") as launch:
        launch.send(number, target)
        assert (launch.wait(30), launch.output) == (143, "preempted: saved\n")


@pytest.mark.faults
def test_under_nohup_a_hangup_reaches_no_rank():
    with started("save slowly", "save slowly", under_nohup=True) as launch:
        launch.send(SIGHUP, GROUP)
        launch.send(SIGUSR1, LAUNCHER)
        assert launch.wait(30) == 143
    assert "SIGUSR1" in {file.read_text() for file in Path().glob("received*")}  # the later one may be asked again


@pytest.mark.faults
@pytest.mark.parametrize(("number", "status"), [(SIGINT, 130), (SIGKILL, -SIGKILL)])
def test_a_second_ctrl_c_or_a_killed_launcher_ends_every_rank(number, status):
    with started("hang", "hang") as launch:
        launch.send(SIGINT, LAUNCHER)
        launch.wait_for(Path("asked1").exists)
        launch.send(number, LAUNCHER)
        assert launch.wait(30) == status


@pytest.mark.faults
@pytest.mark.parametrize(
    ("parts", "status", "output"),
    [
        (("finish", "finish"), 0, ""),
        (("fail", "fail"), 1, "error: rank 0 is out of luck\n"),
        (("lose contact", "fail"), 1, "On rank 1:\nerror: rank 1 is out of luck\n"),
        (("hang", "die"), 1, "error: Rank 1 was ended by signal 9"),
    ],
)
def test_the_cause_of_an_ending_is_printed_once(parts, status, output):
    with started(*parts) as launch:
        assert launch.wait(30) == status
        assert launch.output.startswith(output) and launch.output.count("error") == status


def test_it_is_refused_under_another_launcher_and_for_an_impossible_count(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "gpt", "--ranks", "0"])
    assert capsys.readouterr().err.splitlines()[1:] == ["See: composer-lm train --help"]
    assert main(["train", "gpt", "--ranks", "100000"]) == 2
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert main(["train", "gpt", "--ranks", "2"]) == 2
    assert "a launcher has started this one" in capsys.readouterr().err
