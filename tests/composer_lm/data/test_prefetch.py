import re
import threading
from collections import Counter
from pathlib import Path

import pytest
from pydantic import ByteSize, TypeAdapter

from composer_lm.data.cache_size import small_cache_warning
from composer_lm.data.collation import Sequences
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.loader import BatchLoader
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.distributed.world import World
from composer_lm.workflows.bench.synthetic import write_random_shards
from data_tools.common.storage import Store
from tests import runs

SHARDS, ROWS = 40, 32  # in each


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("composer_lm.workflows.bench.synthetic.SHARD_BYTES", ROWS * 8 * 2)
    write_random_shards(tmp_path / "remote", SHARDS * ROWS, 8, 300)
    return Source.find("cache", str(tmp_path / "remote"), "train")


@pytest.fixture
def downloads(monkeypatch):
    """The file and the thread of each."""
    seen, download = [], Store.download

    def noted(self, path):
        seen.append((path.name, threading.current_thread().name))
        download(self, path)

    monkeypatch.setattr(Store, "download", noted)
    return seen


def settle():
    while busy := [thread for thread in threading.enumerate() if thread.name == "prefetcher"]:
        busy[0].join()


def read_epoch(source, limit, world=None, **shuffling):
    """As if a step took longer than a download. Returns the most bytes that the cache held."""
    loader, most = BatchLoader(Sequences(Shards(Mixture.of(source), limit, **shuffling), 8), 16, world or World()), 0
    loader.download_ahead()
    settle()
    for _ in loader:
        settle()
        most = max(most, sum(path.stat().st_size for path in source.folder.glob("*.mds")))
    loader.close()
    return most


@pytest.mark.parametrize("algorithm", ["py1e", "py1br", "py1s"])
def test_under_the_advised_limit_each_shard_comes_once_and_before_it_is_needed(source, downloads, algorithm):
    shuffling = Shuffling(True, 3, algorithm, 128)
    advice = re.search(r"Raise it to (\w+)", small_cache_warning(1, [[source]], shuffling, 1, 1))[1]
    limit = TypeAdapter(ByteSize).validate_python(advice)
    assert small_cache_warning(limit, [[source]], shuffling, 1, 1) is None
    assert read_epoch(source, limit, **vars(shuffling)) <= limit < sum(source.entries.sizes) / 2
    assert len({name for name, _ in downloads}) == SHARDS and len(downloads) <= 1.1 * SHARDS
    assert sum(thread != "prefetcher" for _, thread in downloads) <= 0.1 * SHARDS


def test_the_advised_block_size_suits_the_limit(source, downloads):
    limit = 8 * max(source.entries.sizes)
    size = int(re.search(r"shuffle_block_size=(\d+)", small_cache_warning(limit, [[source]], Shuffling(True), 1, 1))[1])
    read_epoch(source, limit, shuffle=True, shuffle_block_size=size)
    assert size >= 128 and len(downloads) <= 1.1 * SHARDS


def test_a_node_downloads_for_all_its_ranks_and_not_for_other_nodes(source, downloads):
    read_epoch(source, None, World(2, 4, 0, 2), shuffle=True, shuffle_block_size=128, num_canonical_nodes=2)
    assert Counter(thread for _, thread in downloads) == {"prefetcher": SHARDS // 2}


def test_a_run_warns_of_a_cache_that_is_smaller_than_its_shuffle(tmp_path, caplog):
    remote = runs.write_small_shards(tmp_path / "corpus")
    settings = [f"variables.data_remote={remote}", "train_loader.dataset.cache_limit=3kb", "max_duration=1ba"]
    runs.train("cache", "run", *settings)
    assert re.search(r"train_loader.dataset.cache_limit.*many times.*Raise it to \d+kb.*shuffle_block", caplog.text)
    assert Path("cache").is_dir()
