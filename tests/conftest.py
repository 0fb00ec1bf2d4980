import os
import threading
import uuid

import hypothesis
import pytest
import tenacity

from tests import loopback
from tests.proxy import s3_proxy

pytest.register_assert_rewrite("tests.runs", "tests.post_training", "tests.faults.victim")
os.environ.update(loopback.ENVIRONMENT)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with loopback.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """The URL of an empty prefix on a real S3 server."""
    return f"s3://bucket/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def proxy(s3_endpoint):
    """Stands between the test and the S3 server."""
    with s3_proxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture
def instant_retries(monkeypatch):
    """Retries take no time. `now` is how long this thread would have waited."""

    class Clock(threading.local):
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr("data_tools.common.storage.time", clock := Clock())
    monkeypatch.setattr(tenacity.nap, "time", clock)
    return clock
