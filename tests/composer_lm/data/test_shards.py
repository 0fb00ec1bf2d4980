import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from streaming import MDSWriter

from composer_lm.data import shard_file
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.workflows.bench.synthetic import write_random_shards
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest, Split, TokenizerInfo

ROWS, LAST = 12, 11
CAUSE = r"shard\.\d+\.mds.*converted again under this run.*start a new run"
KINDS = {
    "ours": {"encoding": "ndarray:uint16:32", "hashes": ["xxh64"]},
    "of varying size": {"encoding": "ndarray", "hashes": ["sha1"]},
    "without hashes": {"encoding": "ndarray", "hashes": []},
}


def convert(folder, out, value, encoding, hashes, in_place=False):
    """Several shards in which every token is `value`. Without hashes, the index is the same for any."""
    written = Store(str(folder / f"written-{value}"))
    with MDSWriter(out=written.url, columns={"tokens": encoding}, hashes=hashes, size_limit=400) as writer:
        for _ in range(ROWS):
            writer.write({"tokens": np.full(32, value, np.uint16)})
    for name in written.files():
        file = Store(out) / "train" / name
        if in_place:  # as `cp -p` does
            before = file.path.stat()
            file.path.write_bytes((written / name).read())
            os.utime(file.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        else:
            file.upload(written.path / name)
    Manifest(32, "uint16", TokenizerInfo("none", "0", 9, 0), {"train": Split(1, 1, 1, ROWS)}, {}).write(Store(out))


def load(local, remote=None, cache_limit=None):
    return Shards(Mixture.of(Source.find(local, remote, "train")), cache_limit)


def values(shards, rows=range(ROWS)):
    return {int(shards.get_item(row)["tokens"][0]) for row in rows}


@pytest.fixture
def verifications(monkeypatch):
    paths, verify = [], shard_file.ShardFile._verify
    monkeypatch.setattr(shard_file.ShardFile, "_verify", lambda *args: paths.append(args[0].path) or verify(*args))
    return paths


def test_few_files_stay_open_however_many_shards_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("composer_lm.workflows.bench.synthetic.SHARD_BYTES", 1)
    monkeypatch.setattr("composer_lm.data.shards._OPEN_FILES", 3)
    write_random_shards(tmp_path, rows=10, seq_len=8, vocab_size=50)
    shards = Shards(Mixture.of(Source.find(str(tmp_path), None, "train")))
    for row in range(10):
        shards.get_item(row)
    assert sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_local_shard_that_is_replaced_is_refused_when_it_is_next_opened(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("composer_lm.data.shards._OPEN_FILES", 1)
    convert(tmp_path, "data", 1, **KINDS[kind])
    shards, unread = load("data"), load("data")
    assert values(shards) == {1}
    convert(tmp_path, "data", 2, **KINDS[kind])
    assert values(shards, [LAST]) == {1}  # it is still open
    for reader in (shards, unread):
        with pytest.raises(InputError, match=CAUSE):
            reader.get_item(0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_open_shard_that_is_rewritten_in_place_is_refused(tmp_path, kind):
    convert(tmp_path, "data", 1, **KINDS[kind])
    shards = load("data")
    assert values(shards) == {1}
    convert(tmp_path, "data", 2, **KINDS[kind], in_place=True)
    with pytest.raises(InputError, match=CAUSE):
        shards.get_item(LAST)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_that_another_worker_downloads_again_is_refused(tmp_path, s3, kind):
    convert(tmp_path, s3, 1, **KINDS[kind])
    shards, other = load("cache", s3, cache_limit=500), load("cache", s3, cache_limit=500)
    assert values(shards) == {1}
    convert(tmp_path, s3, 2, **KINDS[kind])
    if KINDS[kind]["hashes"]:
        other.prefetch([0])
    for reader in (shards, other):
        with pytest.raises(InputError, match=CAUSE):
            reader.get_item(0)


def test_a_new_run_gets_no_stale_cache_of_shards_without_hashes(tmp_path, s3):
    for value in (1, 2):
        convert(tmp_path, s3, value, **KINDS["without hashes"])
        assert values(load("cache", s3)) == {value}


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_file_that_is_provably_the_same_is_hashed_once(tmp_path, monkeypatch, verifications, cache):
    monkeypatch.setattr("composer_lm.data.shards._OPEN_FILES", 1)
    convert(tmp_path, "data", 1, **KINDS["ours"])
    shards = load(cache, "data", cache_limit=10**6) if cache else load("data")
    for _ in range(2):
        shards.prefetch(range(ROWS))
        assert values(shards) == {1}
    assert len(verifications) == len(set(verifications)) > 1


def test_the_same_content_written_again_is_read_on(tmp_path):
    convert(tmp_path, "data", 1, **KINDS["without hashes"])
    shards = load("data")
    assert values(shards) == {1}
    for file in Path("data/train").glob("*.mds"):
        file.write_bytes(file.read_bytes())
    assert values(shards) == {1}


def test_the_cache_removes_only_its_shards_and_writes_nowhere_else(tmp_path):
    convert(tmp_path, "data", 1, **KINDS["ours"])
    shards = load("cache", "data", cache_limit=500)
    (mine := shards.caches[0] / "mine.mds").write_bytes(b"x")
    assert values(shards) == {1} and mine.exists()

    index = Path("data/train/index.json")
    index.write_text(index.read_text().replace("shard.00000", "../shard.00000"))
    with pytest.raises(InputError, match="outside its folder"):
        load("cache", "data")
