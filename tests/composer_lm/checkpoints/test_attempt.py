"""An attempt that was given up for dead comes back, after a newer one has taken its run over."""

import threading

import pytest

from composer_lm.checkpoints import attempt
from composer_lm.checkpoints.attempt import Attempt, Superseded, take_over
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests import runs
from tests.composer_lm.checkpoints.meddling import PLANS, RUN, contents, manager


@pytest.fixture(params=["disk", "s3"])
def store(request):
    store = Store(request.getfixturevalue("s3") if request.param == "s3" else "ck")
    store.check_writable()
    return store


def test_the_older_attempt_stops_and_changes_nothing(shards, undisturbed, store):
    left = {}

    def be_replaced(state):
        manager(state).wait()
        runs.train(shards, "newer", *RUN, f"save_folder={store}")
        left.update(contents(store))

    PLANS["batch_start", 7] = be_replaced
    with pytest.raises(Superseded, match="has taken over the run"):
        runs.train(shards, "older", *RUN, f"save_folder={store}")
    assert contents(store) == left
    runs.assert_same_run("newer", undisturbed)


@pytest.mark.parametrize("moment", [("batch_start", 2), ("eval_end", 5)])
def test_it_notices_between_saves_and_leaves_a_shared_run_folder_alone(shards, monkeypatch, moment):
    left = {}

    def be_replaced(state):
        take_over(Store("run/checkpoints"), "gpt")
        left.update(contents("run"))

    monkeypatch.setattr(attempt, "_POLL_SECONDS", 0)
    PLANS[moment] = be_replaced
    with pytest.raises(Superseded):
        runs.train(shards, "run", *RUN)
    assert contents("run") == left


def test_a_command_that_is_refused_does_not_stop_the_running_one(shards, undisturbed):
    def start_by_mistake(state):
        manager(state).wait()
        with pytest.raises(InputError, match="seed: 17 -> 1"):
            runs.train(shards, "other", *RUN, "save_folder=run/checkpoints", "seed=1")
        with pytest.raises(InputError, match="val/nothing"):
            runs.train(
                shards, "other", *RUN, "save_folder=run/checkpoints", "callbacks.early_stopping.monitor=val/nothing"
            )

    PLANS["batch_start", 7] = start_by_mistake
    runs.train(shards, "run", *RUN)
    runs.assert_same_run("run", undisturbed)


@pytest.mark.parametrize("is_left_over", [False, True])
def test_a_write_that_is_paused_after_its_check_cannot_land(store, is_left_over):
    file, older = store / "ba5/state.pt", Attempt(store, take_over(store, "run"))
    if is_left_over:
        file.write(b"of a killed attempt")

    def check_and_be_paused(*arguments):
        Attempt.check(older, *arguments)
        Attempt(store, take_over(store, "run")).write(file, b"newer")

    older.check = check_and_be_paused
    with pytest.raises(Superseded):
        older.write(file, b"older")
    assert file.read() == b"newer"


@pytest.mark.parametrize("held", ["ba10/state.pt", "ba10/record.json", "run/summary.json"])
def test_a_request_that_was_stuck_in_the_network_cannot_land(shards, undisturbed, s3, proxy, held):
    arrived, may_land, left = threading.Event(), threading.Event(), {}

    def delay(method, path):
        if method == "PUT" and held in path and not arrived.is_set():
            arrived.set()
            may_land.wait(60)

    def be_replaced(state):
        assert arrived.wait(60)
        monkey = pytest.MonkeyPatch()
        monkey.setattr("composer_lm.checkpoints.run_folder._copying", threading.Lock())  # as in another process
        runs.train(shards, "newer", *settings)
        monkey.undo()
        left.update(contents(f"{s3}/run"))
        may_land.set()

    settings = [*RUN, f"save_folder={s3}/run", "save_num_checkpoints_to_keep=-1"]
    proxy.rule, PLANS["batch_start", 10] = delay, be_replaced
    with pytest.raises(Superseded):
        runs.train(shards, "older", *settings)
    assert contents(f"{s3}/run") == left
    runs.assert_same_run("newer", undisturbed)
