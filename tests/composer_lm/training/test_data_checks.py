import pytest

from composer_lm.distributed.world import World
from composer_lm.recipe.loading import load_recipe
from composer_lm.training.data_checks import unfair_samples
from composer_lm.training.job import Job
from tests import runs


@pytest.mark.parametrize(
    ("overrides", "is_unfair"),
    [
        ([], True),
        (["train_loader.dataset.shuffle_algo=naive"], False),
        (["train_loader.dataset.num_canonical_nodes=32"], False),
        (["max_duration=1ep"], False),
    ],
)
def test_a_short_run_that_reads_mostly_one_shard_is_warned(tmp_path, monkeypatch, overrides, is_unfair):
    monkeypatch.setattr("data_tools.output.shards.SHARD_BYTES", 40_000)
    shards = runs.write_corpus(tmp_path, train=50_000)
    short = ["train_loader.dataset.shuffle_block_size=1000", "global_train_batch_size=2", "max_duration=100ba"]
    job = Job.prepare(load_recipe(runs.GPT, runs.tiny(shards, "run", *short, *overrides)), World())
    assert len(job.train.first.entries) == 3
    assert ["shuffle_algo=naive" in warning for warning in unfair_samples(job)] == [True] * is_unfair
