import os
from pathlib import Path

import pytest

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.inputs import parts
from data_tools.output import shards
from data_tools.tokenizing import engines
from tests import loopback
from tests.clusters import counting_relay, dask_cluster
from tests.data_tools.converting import contents, prose, run, write_jsonl, write_pairs

pytest.importorskip("distributed")

TEXTS = [prose(number % 380, 150) for number in range(400)]
CURATION = {"near_dedup": True, "filter": ["c4"], "tokenizer": "bpe:300"}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", (40_000, 40_000))
    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(engines, "FAST_ENGINE_MIN_BYTES", 0)


@pytest.fixture(scope="module")
def cluster(s3_endpoint):
    """Of three workers, as the last test kills two."""
    with dask_cluster(3) as started:
        yield started


def test_workers_write_the_bytes_of_one_process_and_no_text_passes_the_coordinator(cluster, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", (2**20, 2**20))
    monkeypatch.setattr(shards, "SHARD_BYTES", 2**21)
    corpus = write_jsonl(tmp_path / "a.jsonl", [prose(number, 1500) for number in range(700)])
    (source := Store(s3) / "a.jsonl").upload(corpus)
    run(corpus, tmp_path / "alone", near_dedup=True, workers=1)
    with (
        counting_relay(os.environ["S3_ENDPOINT_URL"]) as (store, to_store),
        counting_relay(cluster[0]) as (scheduler, to_cluster),
        monkeypatch.context() as patch,
    ):
        for name, value in loopback.endpoint_variables(store).items():
            patch.setenv(name, value)
        run(source, f"{s3}/out", near_dedup=True, scheduler=scheduler)
    assert contents(f"{s3}/out") == contents(tmp_path / "alone")
    assert 0 < sum(to_store + to_cluster) < corpus.stat().st_size / 5


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 40_000}])
def test_relative_paths_a_trained_tokenizer_and_rejects_work_on_a_cluster(cluster, tmp_path, monkeypatch, budget):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("a.jsonl"), ["Too short.", *TEXTS])
    run("a.jsonl", "alone", rejects="alone/rejects.jsonl", workers=1, **CURATION, **budget)
    run("a.jsonl", "out", rejects="out/rejects.jsonl", scheduler=cluster[0], **CURATION, **budget)
    assert contents("out") == contents("alone")
    run("a.jsonl", "out", scheduler=cluster[0], **CURATION, **budget)
    assert contents("out") == contents("alone")


def test_a_workers_notes_and_errors_reach_the_user(cluster, tmp_path, out, notes):
    source = write_pairs(tmp_path / "a.jsonl", [(text, " yes") for text in TEXTS])
    run(source, tmp_path / "alone", seq_len=2000)
    notes.clear()
    run(source, out, seq_len=2000, scheduler=cluster[0])
    assert "The first dialogue" in notes.text
    assert contents(out) == contents(tmp_path / "alone")
    source.write_text(source.read_text() + "{broken\n")
    with pytest.raises(InputError, match=r"a.jsonl, line 401: it is not valid JSON"):
        run(source, tmp_path / "other", scheduler=cluster[0])
    assert not (tmp_path / "other").exists()


def test_workers_without_access_only_tokenize(cluster, tmp_path, out, monkeypatch, notes):
    """Each process finds its own working folder at this path."""
    monkeypatch.chdir(tmp_path)
    source = f"/proc/self/cwd/{write_jsonl(Path('a.jsonl'), TEXTS)}"
    if not os.path.exists(source):
        pytest.skip("there is no /proc")
    run(source, tmp_path / "alone", **CURATION)
    run(source, out, scheduler=cluster[0], **CURATION)
    assert "only tokenizes" in notes.text
    assert contents(out) == contents(tmp_path / "alone")


def test_a_worker_that_is_killed_while_it_holds_ids_changes_nothing(cluster, s3, tmp_path, proxy):
    (address, workers), corpus = cluster, write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (source := Store(s3) / "a.jsonl").upload(corpus)
    run(corpus, tmp_path / "alone", workers=1, **CURATION)

    def kill_at_the_second_shard(method, path):
        if method == "PUT" and path.endswith("train.1.json"):
            workers[0].kill()
            workers[1].kill()

    proxy.rule = kill_at_the_second_shard
    run(source, f"{s3}/out", scheduler=address, **CURATION)
    assert [worker.poll() is None for worker in workers] == [False, False, True]
    assert contents(f"{s3}/out") == contents(tmp_path / "alone")
