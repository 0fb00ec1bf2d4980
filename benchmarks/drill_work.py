"""What the fault drill trains. Each function writes its shards to the S3 server, and gives the run's settings."""

from pathlib import Path

from tests import post_training, runs

SHARDS = "s3://bucket/shards"


def pretraining(folder: Path) -> list[str]:
    """A mixture of two remote streams, in phases."""
    runs.write_small_shards(folder / "web", SHARDS)
    books = runs.write_small_shards(folder / "books", "s3://bucket/books", start=5000)
    streams = {
        "web": {"remote": SHARDS, "local": "cache/web", "proportion": 1},
        "books": {"remote": books, "local": "cache/books", "proportion": 0},
    }
    phases = [
        {"start": "0.2dur", "global_train_batch_size": 12, "scale_lr": True},
        {"start": "0.4dur", "streams": {"web": 1, "books": 2}},
        {"start": "0.8dur", "streams": {"web": 0}, "global_train_batch_size": 7},
    ]
    return [
        "train_loader.dataset.remote=null",
        f"train_loader.dataset.streams={streams}",
        f"phases={phases}",
        "skip_batches=[[9, 10]]",
        "algorithms.skip_step.window=16",
        "model.dropout=0.1",
        "algorithms.embeddings_first.duration=0.5dur",  # so that there are frozen weights
    ]


def dpo(folder: Path) -> list[str]:
    post_training.write(folder, post_training.preferences, out=SHARDS)
    return post_training.DPO


def grpo(folder: Path) -> list[str]:
    """With a KL term, whose starting weights are saved too."""
    post_training.write(folder, post_training.problems, out=SHARDS, no_packing=True)
    return [*post_training.GRPO, post_training.REWARDS]


WORK = {work.__name__: work for work in (pretraining, dpo, grpo)}
