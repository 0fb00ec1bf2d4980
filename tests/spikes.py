"""Shards with garbage planted in them, and the settings under which a tiny run spikes there."""

import random

from tests import runs

ROW = 32
BATCH = 8
SETTINGS = [
    "train_loader.dataset.shuffle=false",
    "optimizer.lr=0.02",
    "scheduler={name: constant}",
    "max_duration=36ba",
]
SKIP_STEP = "algorithms.skip_step={window: 12, sigma: 6}"
REWIND = "callbacks.rewind={back: 4ba, skip: 8ba, window: 12}"


def write_planted(folder, garbage_steps, steps=64):
    """Unshuffled, the batches of `garbage_steps` are of random Cyrillic letters, and all others of English."""
    from data_tools.pipeline import convert

    dice, size = random.Random(0), ROW * BATCH
    words = [word for word in runs.TEXT[:20_000].split() if word.isalpha()]

    def batch(step):
        if step in garbage_steps:
            return "".join(chr(dice.randrange(0x400, 0x500)) for _ in range(size // 2))
        return " ".join(dice.choices(words, k=size))[:size]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text("".join(map(batch, range(1, steps + 1))), encoding="utf-8")
    (folder / "val.txt").write_text(batch(0))
    out = str(folder / "shards")
    convert([str(folder / "train.txt")], out, tokenizer="bytes", seq_len=ROW, val=[str(folder / "val.txt")])
    return out
