"""A tiny corpus, a tiny recipe, and ways to run it and to read what it left."""

import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch

from composer_lm.checkpoints.locating import open_checkpoint
from composer_lm.checkpoints.state_io import read_weights
from composer_lm.workflows.fit import fit
from tests import loopback

ROOT = Path(__file__).resolve().parents[1]
GPT = str(ROOT / "tests/tiny.yaml")
TRAIN = str(ROOT / "composer_lm/train.py")
TEXT = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore").decode()
STEPS_PER_EPOCH = 7  # of 8 rows, with 3 rows to spare


def write_corpus(folder, out=None, *, train=59 * 32 - 11, val=21 * 32 - 7, start=0, tokenizer="bytes", test=0):
    """59 training and 21 validation rows of 32 bytes. Both last rows are padded."""
    from data_tools.pipeline import convert

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text(TEXT[start : start + train - 1])
    (folder / "val.txt").write_text(TEXT[start + train : start + train + val - 1])
    out = out or str(folder / "shards")
    splits = {"val": [str(folder / "val.txt")]}
    if test:
        (folder / "test.txt").write_text(TEXT[-test:])
        splits["test"] = [str(folder / "test.txt")]
    convert([str(folder / "train.txt")], out, tokenizer=tokenizer, seq_len=32, **splits)
    return out


def write_small_shards(folder, out=None, **options):
    """The same corpus in shards of a few rows, so that a run downloads them as it goes."""
    with patch("data_tools.output.shards.SHARD_BYTES", 1024):
        return write_corpus(folder, out, **options)


def tiny(shards, run_dir, *overrides):
    """Overrides that make the recipe tiny."""
    return [
        f"variables.data_{'remote' if '://' in shards else 'local'}={shards}",
        f"run_dir={run_dir}",
        "device=cpu",
        "model.d_model=32",
        "model.n_layers=2",
        "global_train_batch_size=8",
        "max_duration=10ba",
        "eval_interval=5ba",
        "save_interval=5ba",
        *overrides,
    ]


def train(shards, run_dir, *overrides):
    return fit(GPT, tiny(shards, run_dir, *overrides))


def launcher(ranks):
    return [sys.executable, *(["-m", "composer.cli.launcher", "-n", str(ranks)] if ranks > 1 else [])]


def train_on_ranks(ranks, runs, folder):
    """Do several runs, each a list of overrides, in one launch: starting the ranks costs more than a tiny run."""
    (folder / "runs.json").write_text(json.dumps(runs))
    start = launcher(ranks if torch.cuda.is_available() else 1)  # CUDA does not survive a fork
    done = subprocess.run(
        [*start, str(ROOT / "tests/rank_driver.py"), GPT, str(ranks)],
        cwd=folder,
        env=os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(loopback.free_port())},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]


def rows(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def series(run_dir, metric):
    return [row[metric] for row in rows(run_dir) if metric in row]


def results(run_dir):
    """Every metric but those that measure time or memory."""
    return [
        {k: v for k, v in row.items() if not k.startswith(("throughput/", "time/", "memory/"))} for row in rows(run_dir)
    ]


def summary(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def weights(model, which="last"):
    with open_checkpoint(str(model), which) as checkpoint:
        return {name: tensor.clone() for name, tensor in read_weights(checkpoint.path).items()}


def assert_same_run(one, other):
    assert results(one) == results(other)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def tables(run_dir, name):
    lines = (Path(run_dir) / "tables.jsonl").read_text().splitlines()
    return {table["step"]: table["rows"] for table in map(json.loads, lines) if table["name"] == name}
