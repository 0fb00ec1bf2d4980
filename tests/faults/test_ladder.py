"""A real ladder on two ranks, whose driver is killed, and a sweep over seeds."""

import csv
import json
import subprocess
import sys

import pytest
import torch
import yaml

from composer_lm.studies.ladders.definition import Ladder
from tests import runs
from tests.faults.test_sweep import wait_for

pytestmark = pytest.mark.faults

COMMAND = [sys.executable, "-c", "from composer_lm.cli import run; run()"]


def test_a_killed_ladder_goes_on_and_ends_as_single_runs_would(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"variables.data_local": shards, "model.n_layers": 1, "model.base_width": 16}
    settings |= {"fsdp_config.state_dict_type": "sharded", "optimizer.lr": 3e-4}
    sizes = {f"d{width}": {"model.d_model": width} for width in (16, 32)}
    file = {"recipe": runs.GPT, "settings": settings, "sizes": sizes, "budgets": ["10ba", "60ba"], "warmup": "2ba"}
    (tmp_path / "l.yaml").write_text(yaml.safe_dump(file))
    command, log = [*COMMAND, "ladder", "l.yaml", "--ranks=2"], tmp_path / "ladders/l/d16/60ba/metrics.jsonl"
    with subprocess.Popen(command) as driver:
        try:
            wait_for(lambda: log.exists() and '"step": 12' in log.read_text(), driver)
        finally:
            driver.kill()
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)

    assert done.returncode == 0, done.stderr
    assert len(runs.summary(log.parent)["resumed_from"]) == 2
    with open("ladders/l/runs.csv") as results:
        losses = {row["run"]: float(row["loss"]) for row in csv.DictReader(results)}
    assert list(losses) == ["d16/10ba", "d16/60ba", "d32/10ba", "d32/60ba"]
    ladder = Ladder.read("l.yaml", ladder_dir="alone")
    (rung,) = ladder.rungs("d16", [60])
    assert runs.fit(runs.GPT, ladder.rung_overrides(rung))["metrics"]["val/loss"] == pytest.approx(losses[rung.name])
    torch.testing.assert_close(runs.weights(log.parent), runs.weights("alone/d16/60ba"), atol=1e-4, rtol=0)


def test_a_sweep_over_seeds_ranks_by_the_mean(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = {"recipe": runs.GPT, "method": "grid", "metric": {"name": "val/loss"}, "seeds": 3}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(file | {"parameters": {"optimizer.lr": {"values": [1e-4, 1e-2]}}}))
    done = subprocess.run([*COMMAND, "sweep", "s.yaml", *runs.tiny(shards, "unused")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    best, _ = json.loads((tmp_path / "sweeps/s/trials.json").read_text())
    losses = [runs.summary(f"sweeps/s/trial-1/seed-{seed}")["best"]["value"] for seed in (1, 2, 3)]
    assert len(set(losses)) == 3 and best["value"] == pytest.approx(sum(losses) / 3)
    assert "worse (p = " in done.stdout and "the mean of 3 seeds" in (tmp_path / "sweeps/s/best.yaml").read_text()
