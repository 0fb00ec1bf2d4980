import json
import re
from pathlib import Path

import pytest
import torch

from composer_lm.cli import main
from composer_lm.distributed.signals import Preempted
from composer_lm.evals.benchmarks.scoring import Scoring
from data_tools.common.errors import InputError
from tests import benchmark_files, runs
from tests.composer_lm.checkpoints.meddling import preempt


@pytest.fixture
def tasks():
    return f"icl_tasks={benchmark_files.write(Path(), 'choice', 'answer', count=3)}"


def steps(run, metric):
    return [row["step"] for row in runs.rows(run) if metric in row]


def test_they_have_their_own_interval_choose_the_best_step_and_leave_the_training_alone(shards, tasks, capsys, caplog):
    runs.train(shards, "plain", "model.dropout=0.1")
    settings = [tasks, "icl_interval=4ba", "save_best.monitor=choice/bits_per_byte", "save_num_checkpoints_to_keep=-1"]
    summary = runs.train(shards, "run", "model.dropout=0.1", *settings)
    torch.testing.assert_close(runs.weights("run"), runs.weights("plain"), rtol=0, atol=0)
    assert (steps("run", "benchmarks/centred_mean"), steps("run", "val/loss")) == ([4, 8, 10], [5, 10])
    assert summary["best"]["value"] == min(runs.series("run", "choice/bits_per_byte"))
    assert [line.split()[2] for line in caplog.messages if line.startswith("step 10: ")][-4:] == [
        *("val", "choice", "answer", "benchmarks")
    ]
    assert main(["eval", "run", "--which", "all", "--tasks", "choice.jsonl", "--data", shards, "--json"]) == 0
    each = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [scores["step"] for scores in each] == [4, 5, 8, 10]
    for name in ("choice/bits_per_byte", "val/loss"):
        assert [s[name] for s in each if s["step"] in steps("run", name)] == pytest.approx(runs.series("run", name))


def test_early_stopping_counts_only_its_own_metrics_evaluations(shards, tasks, caplog):
    stopping = "callbacks.early_stopping={monitor: choice/acc, patience: 2, min_delta: 1}"
    summary = runs.train(shards, "run", tasks, "icl_interval=3ba", "eval_interval=2ba", stopping)
    assert (summary["status"], summary["step"]) == ("stopped_early", 9)
    assert "between two evaluations of val" in caplog.text


def test_a_run_that_is_stopped_within_a_benchmark_resumes_exactly(shards, tasks, monkeypatch):
    monkeypatch.setattr("composer_lm.evals.benchmarks.scoring._ANSWERS_AT_ONCE", 1)
    score_part = Scoring.score_part
    with monkeypatch.context() as patches, pytest.raises(Preempted):
        patches.setattr(Scoring, "score_part", lambda self, part: (score_part(self, part), part and preempt(None)))
        runs.train(shards, "run", tasks)
    for name in ("run", "undisturbed"):
        runs.train(shards, name, tasks)
    runs.assert_same_run("run", "undisturbed")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("icl_tasks=[bad.jsonl]", "bad.jsonl, line 1"),
        ("icl_tasks=[{dataset_uri: choice.jsonl, label: val}]", "label 'val'"),
        ("icl_tasks=[choice.jsonl, choice.jsonl]", "label 'choice' is taken"),
        ("icl_tasks=[{dataset_uri: choice.jsonl, icl_task_type: code_evaluation}]", "ever run"),
        ("icl_interval=2ba", "no benchmark"),
        ("icl_tasks=[choice.jsonl] icl_interval=1ba eval_interval=null callbacks.early_stopping={}", "only at the end"),
    ],
)
def test_a_mistake_is_refused_before_training(shards, tasks, override, message):
    Path("bad.jsonl").write_text('{"query": "x", "choices": ["a", "b"], "gold": "b"}')
    with pytest.raises(InputError, match=message):
        runs.train(shards, "run", *re.split(r" (?=[\w.]+=)", override))
    assert not Path("run/metrics.jsonl").exists()
