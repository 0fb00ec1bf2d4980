"""Real servers behind a proxy that fails."""

import logging
import multiprocessing
from collections import Counter

import boto3
import numpy as np
import pytest

from data_tools.common import storage
from data_tools.common.buckets import transfers
from data_tools.common.storage import StorageError, Store
from tests.proxy import CUT, HOLD, LOSE_ANSWER, SLOW_DOWN

FAILURES = (SLOW_DOWN, 500, CUT, LOSE_ANSWER)


@pytest.fixture
def kind():
    return "s3"


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("data_tools"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("data_tools"), "propagate", False)
    return caplog


def parts(count, seed=0):
    return np.random.default_rng(seed).bytes((count - 1) * transfers.PART_BYTES + 7)


def unfinished_uploads(file):
    key = file.url.removeprefix("s3://bucket/")
    return boto3.client("s3").list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads", [])


@pytest.mark.parametrize(
    ("kind", "count"), [("oci", 200), ("azure", 12), ("gs", 12), pytest.param("s3", 60, marks=pytest.mark.faults)]
)
def test_many_parts_go_up_and_down_while_requests_fail(store, front, count, tmp_path, kind):
    (tmp_path / "up").write_bytes(data := parts(count))
    failed = front.throttle(
        0.03, FAILURES[:3] if kind == "gs" else FAILURES, seed=1
    )  # that emulator takes no part twice
    assert store.upload_if(tmp_path / "up", None)
    store.download(tmp_path / "down")
    assert failed and (tmp_path / "down").read_bytes() == data


def test_a_failed_part_is_repeated_alone(store, front):
    requests = Counter()

    def fail_the_second_part_twice(method, path):
        part = path.partition("partNumber=")[2][:1] or front.current.headers.get("Range", "")[6:7]
        requests[method, part] += 1
        return SLOW_DOWN if part in ("2", "5") and requests[method, part] <= 2 else None

    front.rule = fail_the_second_part_twice
    store.write(data := parts(3))
    assert store.read() == data
    assert [requests["PUT", number] for number in "123"] == [1, 3, 1]
    assert [requests["GET", first_digit] for first_digit in "051"] == [1, 3, 1]


def test_two_failures_end_nothing_however_brief_the_patience(store, front):
    requests = Counter()

    def fail_twice(method, path):
        requests[method, path] += 1
        return 500 if requests[method, path] % 3 else None

    front.rule, folder = fail_twice, Store(store.url, patience=0)
    assert (folder / "file").write_if(b"x", None) and (folder / "file").version()
    assert (folder / "file").read() == b"x" and folder.files() == {"file": 1}


@pytest.mark.parametrize("kind", ["s3", "azure", "oci"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_conditional_write_knows_itself_when_its_answer_is_lost(store, front, count):
    lost = []

    def lose_once(method, path):
        if front.current.headers["If-None-Match"] and not lost:
            lost.append(path)
            return LOSE_ANSWER
        return None

    front.rule = lose_once
    assert store.write_if(parts(count), None) and lost


@pytest.mark.parametrize("answer", ["a rival", 409, 412])
def test_a_lost_condition_aborts_the_upload(store, front, answer):
    def interfere(method, path):
        if answer == "a rival" and "partNumber=2" in path:
            store.write(b"rival")
        return answer if answer != "a rival" and front.current.headers["If-None-Match"] else None

    front.rule = interfere
    assert not store.write_if(parts(2), None)
    assert not unfinished_uploads(store)
    assert store.read() == b"rival" if answer == "a rival" else store.version() is None


@pytest.mark.parametrize("count", [1, 2])
def test_a_store_without_conditions_gets_plain_writes_and_one_warning(store, front, warnings, count):
    front.rule = lambda method, path: 501 if {"If-Match", "If-None-Match"} & set(front.current.headers) else None
    assert store.write_if(parts(count), None) and store.write_if(b"2", store.version())
    assert not store.write_if(b"3", None) and store.read() == b"2"
    assert warnings.text.count("no conditional writes") == 1


@pytest.mark.parametrize("kind", ["s3", "gs", "azure", "oci"])
def test_a_version_and_a_new_small_file_cost_one_request_each(store, front):
    store.files()
    requests = []
    front.rule = lambda method, path: requests.append(method)
    assert store.version() is None and store.write_if(b"x", None) and store.version()
    assert len(requests) == 3


@pytest.mark.parametrize(("kind", "count"), [("s3", 2), ("oci", 3), ("oci", 1)])
def test_a_download_never_mixes_two_versions(store, front, count):
    store.write(parts(2))
    newer = [data := parts(count, seed=1)]

    def replace_midway(method, path):
        if newer and front.current.headers.get("Range", "").startswith(f"bytes={transfers.PART_BYTES}"):
            store.write(newer.pop())

    front.rule = replace_midway
    assert store.read() == data


@pytest.mark.parametrize("kind", ["s3", "gs", "azure", "oci"])
def test_a_store_that_never_answers_gives_an_error(store, front, monkeypatch):
    monkeypatch.setattr(storage, "TIMEOUTS", (0.05, 0.05))
    front.rule = lambda method, path: HOLD
    silent = Store(store.url.replace("oci://bucket", "oci://bucket@space"), patience=0)
    for action in (silent.read, lambda: silent.write(b"x")):
        with pytest.raises(StorageError, match="Cannot"):
            action()


def test_a_forked_worker_has_connections_of_its_own(store):
    from data_tools.common.buckets import clients

    store.write(b"x")
    with clients._lock:  # as when another thread makes a client at the moment of the fork
        worker = multiprocessing.get_context("fork").Process(target=store.write, args=(b"y",), daemon=True)
        worker.start()
    worker.join(60)
    assert worker.exitcode == 0 and store.read() == b"y"
