import pytest

from tests import runs
from tests.composer_lm.checkpoints.meddling import PLANS, RUN


@pytest.fixture(scope="session")
def undisturbed(shards, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("undisturbed")
    runs.train(shards, run_dir, *RUN)
    return run_dir


@pytest.fixture(autouse=True)
def every_plan_is_carried_out():
    yield
    left = dict(PLANS)
    PLANS.clear()
    assert not left
