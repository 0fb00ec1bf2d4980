"""Doing something to a run in this process, at an exact event and step."""

import os
import signal

import pytest
from composer import Callback

from composer_lm import registry
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.distributed.signals import Preempted
from data_tools.common.storage import Store
from tests import runs

RUN = ["model.dropout=0.1", "max_duration=20ba", "callbacks.meddler={}"]
PLANS = {}  # (event, step) -> what to do there, once


@registry.callbacks.register("meddler")
class Meddler(Callback):
    def run_event(self, event, state, logger):
        PLANS.pop((event.value, state.timestamp.batch.value), lambda state: None)(state)


class Crash(Exception):
    pass


def manager(state):
    return next(callback for callback in state.callbacks if hasattr(callback, "checkpoints")).checkpoints


def crash(state):
    raise Crash


def preempt(state):
    os.kill(os.getpid(), signal.SIGTERM)


def interrupted(shards, event, step, action, *overrides, run_dir="run"):
    PLANS[event, step] = action
    with pytest.raises((Crash, Preempted)):
        runs.train(shards, run_dir, *RUN, *overrides)


def names(folder="run/checkpoints"):
    return list(CheckpointStore(Store(folder)).folders())


def contents(folder):
    store = Store(str(folder))
    return {name: (store / name).read() for name in store.files()}
