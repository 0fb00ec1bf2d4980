import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from composer_lm import load_model
from composer_lm.cli import main
from composer_lm.workflows.batch import batch_rows
from composer_lm.workflows.plan import plan
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import runs

RAMP, ANNEAL = "{start: 4ba, global_train_batch_size: 12, scale_lr: true}", "{start: 8ba, streams: {a: 1, b: 3}}"
PHASES = f"phases=[{RAMP}, {ANNEAL}]"
COMMON = ["scheduler={name: constant}", "max_duration=12ba", "save_interval=2ba", "eval_interval=null"]
COMMON += ["save_num_checkpoints_to_keep=-1"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return runs.write_corpus(tmp_path_factory.mktemp("other"), train=20 * 32, start=9000)


def streams(**named):
    given = {name: {"local": local, "proportion": proportion} for name, (local, proportion) in named.items()}
    return f"train_loader.dataset.streams={given}"


@pytest.fixture(scope="module")
def mixed(shards, other):
    return [*COMMON, streams(a=(shards, 1), b=(other, 0))]


@pytest.fixture(scope="module")
def phased(shards, mixed, tmp_path_factory):
    runs.train(shards, folder := tmp_path_factory.mktemp("phased"), *mixed, PHASES)
    return folder


def test_a_phase_changes_the_batch_the_learning_rate_and_the_shares_at_its_step(phased):
    a, b = (runs.series(phased, f"stream/{name}/tokens") for name in "ab")
    assert [tokens // 32 for tokens in a] == [8, 16, 24, 32, 44, 56, 68, 80, 83, 86, 89, 92]
    assert [tokens // 32 for tokens in b] == [0] * 8 + [9, 18, 27, 36]
    assert runs.series(phased, "stream/b/epochs")[-1] == 36 / 20
    assert runs.series(phased, "lr") == pytest.approx([2e-3] * 4 + [2e-3 * math.sqrt(12 / 8)] * 8)
    assert runs.summary(phased)["tokens"] == a[-1] + b[-1]
    assert "a phase began with step 9" in (phased / "report.html").read_text()


def test_each_streams_loss_is_that_of_the_rows_that_batch_shows(shards, mixed, phased):
    trained, row = load_model(str(phased), which="10"), runs.rows(phased)[10]
    shown = list(batch_rows(runs.GPT, runs.tiny(shards, phased, *mixed, PHASES), step=11))
    assert Counter(each["stream"] for each in shown) == {"a": 3, "b": 9}
    for name in "ab":
        texts = [trained.tokenizer.encode(each["text"]) for each in shown if each["stream"] == name]
        logits = torch.cat([trained.network.logits(torch.tensor([ids]))[0, :-1] for ids in texts])
        loss = F.cross_entropy(logits, torch.tensor([token for ids in texts for token in ids[1:]]))
        assert row[f"stream/{name}/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert len(runs.series(phased, "stream/b/loss")) == 4


def test_plan_gives_what_the_run_reads(shards, mixed, phased, capsys):
    planned, last = plan(runs.GPT, runs.tiny(shards, "run", *mixed, PHASES)), runs.rows(phased)[-1]
    assert planned["tokens_by_stream"] == {name: last[f"stream/{name}/tokens"] for name in "ab"}
    assert planned["passes_by_stream"] == {name: last[f"stream/{name}/epochs"] for name in "ab"}
    assert [phase["tokens"] // 32 for phase in planned["phases"]] == [32, 48, 48]
    assert main(["plan", "long-run"]) == 0
    assert "1,024" in capsys.readouterr().out.partition("Phase, in steps")[2]


def test_a_branch_that_adds_a_stream_and_phases_equals_a_run_that_had_them(shards, other, phased):
    runs.train(shards, "trunk", *COMMON, streams(first=(shards, 5)), "max_duration=4ba")
    runs.train(shards, "branch", *COMMON, streams(b=(other, 0), a=(shards, 1)), PHASES, "load_path=trunk")
    torch.testing.assert_close(runs.weights("branch"), runs.weights(phased), rtol=0, atol=0)


def test_a_plain_dataset_can_become_a_stream_and_keeps_its_place(shards, other, mixed):
    runs.train(shards, "run", *COMMON, "max_duration=8ba")

    def rows(*settings):
        shown = batch_rows(runs.GPT, runs.tiny(shards, "run", *settings), step=9, count=8)
        return [each["row"] for each in shown if each["stream"] != "b"]

    expected = rows(*COMMON)[:16]
    assert rows(*mixed, f"phases=[{ANNEAL}]") == expected
    assert runs.train(shards, "run", *mixed, f"phases=[{ANNEAL}]")["metrics"]["stream/a/tokens"] == (64 + 8) * 32


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (f"phases=[{RAMP}]", "shares at step 9: a 25%, b 75% -> a 100%"),
        (f"phases=[{ANNEAL}]", "global_train_batch_size at step 5: 12 -> 8"),
        ("train_loader.dataset.streams.b.proportion=1", r"streams.b.proportion: 0.0 -> 1.0(?s:.*)add a phase"),
        ("train_loader.dataset.streams.b.split=val", "the training data of the stream 'b'"),
        ("global_train_batch_size=4", r"global_train_batch_size: 8 -> 4(?s:.*)start: 12ba"),
        ("skip_batches=[[12, 13]]", r"skip_batches: \[12, 13\] is new.*resume_from"),
    ],
)
def test_the_past_cannot_change(shards, mixed, phased, change, words):
    shutil.copytree(phased, "run")
    with pytest.raises(InputError, match=words):
        runs.train(shards, "run", *mixed, PHASES, "max_duration=14ba", change)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("phases=[{start: 2ba, streams: {c: 1}}]", "phases.0.streams.c.*no stream 'c'"),
        ("phases=[{start: 2ba, streams: {a: 0}}]", "nothing to read"),
        ("phases=[{start: 2ba}]", "changes nothing"),
        ("phases=[{start: 2ba, global_train_batch_size: 99}]", "fewer than one batch"),
        (f"phases=[{ANNEAL}, {RAMP}]", "phases.1.start.*in order"),
        ("skip_batches=[3, 4]", "a first and a last step"),
        ("skip_batches=[[4, 3]]", "not a range"),
        ("scheduler={name: exponential, gamma: 0.5}", "decay_period.*no fixed number of steps"),
        ("algorithms.ema.half_life=1000tok", "no fixed number of steps"),
    ],
)
def test_a_mistake_is_named_before_training(shards, mixed, setting, words):
    with pytest.raises(InputError, match=words):
        plan(runs.GPT, runs.tiny(shards, "run", *mixed, PHASES, setting))


@pytest.mark.parametrize("drop_last", [True, False])
def test_durations_in_tokens_hold_across_batch_sizes_and_epochs(shards, drop_last):
    settings = ["max_duration=6400tok", "eval_interval=1280tok", f"train_loader.drop_last={drop_last}"]
    settings += ["phases=[{start: 0.2dur, global_train_batch_size: 20}]"]
    settings += ["scheduler={name: warmup_stable_decay, t_warmup: 512tok, t_anneal: 1280tok}"]
    summary = runs.train(shards, "run", *settings)
    sizes = [8] * 5 + ([20] * 8 if drop_last else [19] + [20, 20, 19] * 2 + [20, 20])
    seen = [sum(sizes[:step]) for step in range(len(sizes) + 1)]
    assert (summary["step"], summary["tokens"]) == (len(sizes), 32 * seen[-1])
    crossing = {step for step in range(1, len(seen)) if seen[step] // 40 > seen[step - 1] // 40}
    assert {row["step"] for row in runs.rows("run") if "val/loss" in row} == crossing | {len(sizes) - 2}
    assert runs.series("run", "lr")[-3:] == pytest.approx([2e-3, 1e-3, 0])


def test_a_run_is_extended_from_before_its_annealing_and_that_mix(shards, mixed):
    settings = [*mixed, "phases=[{start: 0.75dur, streams: {b: 1}}]", "save_interval=null"]
    settings += ["scheduler={name: warmup_stable_decay, t_warmup: 1ba, t_anneal: 0.25dur}"]
    assert runs.train(shards, "run", *settings, "max_duration=5ba")["phases_after"] == [4]
    with pytest.raises(InputError, match="resume_from=STEP, to a checkpoint of step 4"):
        runs.train(shards, "run", *settings, "max_duration=8ba")
    assert runs.train(shards, "run", *settings, "max_duration=8ba", "resume_from=4")["phases_after"] == [6]


def test_a_streams_tokens_are_those_of_its_labelled_rows(tmp_path):
    for name, text in (("short", "ab"), ("long", "x" * 20)):
        Path(f"{name}.jsonl").write_text(
            "".join(f'{{"text": "{n}{text}", "label": "{"yn"[n % 2]}"}}\n' for n in range(8))
        )
        convert([f"{name}.jsonl"], name, tokenizer="bytes", seq_len=32, val_fraction=0, label_field="label")
    metrics = runs.train("short", "run", streams(a=("short", 1), b=("long", 1)), "max_duration=2ba")["metrics"]
    assert [metrics[f"stream/{name}/tokens"] for name in "ab"] == [8 * (2 + 3), 8 * (2 + 21)]  # after "y\n" or "n\n"
    assert metrics["train/loss"] == pytest.approx((4 * metrics["stream/a/loss"] + 22 * metrics["stream/b/loss"]) / 26)


def test_weights_alone_on_the_same_data_warn_of_the_replay(shards, other, finished, caplog):
    runs.train(other, "other", f"load_path={finished}", "load_weights_only=true", "max_duration=1ba")
    assert "come again" not in caplog.text
    runs.train(shards, "same", f"load_path={finished}", "load_weights_only=true", "max_duration=1ba")
    assert "come again" in caplog.text and "phase" in caplog.text


def test_a_branch_that_would_have_annealed_already_warns_of_the_drop(shards, mixed, phased, caplog):
    branch = [*mixed, PHASES, f"load_path={phased}", "max_duration=14ba"]
    runs.train(shards, "gentle", *branch, "scheduler={name: warmup_stable_decay, t_warmup: 1ba, t_anneal: 2ba}")
    assert "drops" not in caplog.text
    runs.train(shards, "steep", *branch, "scheduler={name: warmup_stable_decay, t_warmup: 1ba, t_anneal: 10ba}")
    assert "drops to 0.24 of its peak" in caplog.text and "t_anneal=2ba" in caplog.text
    runs.train(shards, "cosine", *branch, "scheduler={name: cosine}")
    assert "drops from 1.2 to 0.06" in caplog.text


def test_an_evaluation_of_some_rows_takes_them_from_all_its_streams(shards, other):
    both = {"a": {"local": shards}, "b": {"local": other}}
    settings = ["max_duration=1ba", "eval_loader.max_rows=10"]
    mixed = runs.train(shards, "both", *settings, f"eval_loader.dataset.streams={both}")["metrics"]["val/loss"]
    halves = [
        runs.train(shards, name, *settings, "eval_loader.max_rows=5", f"eval_loader.dataset.local={local}")
        for name, local in (("a", shards), ("b", other))
    ]
    assert mixed == pytest.approx(sum(half["metrics"]["val/loss"] for half in halves) / 2, abs=1e-6)


def test_batch_prints_each_row_on_a_line_of_its_own(shards, capsys):
    settings = runs.tiny(shards, "run", "train_loader.dataset.shuffle=false", "skip_batches=[[2, 3]]")
    assert main(["batch", runs.GPT, "--step", "1", "--count", "2", "--json", *settings]) == 0
    shown = list(map(json.loads, capsys.readouterr().out.splitlines()))
    expected = [(1, n) for n in range(8)] + [(2, n) for n in range(24, 32)]
    assert shown == [
        {"step": s, "stream": None, "row": n, "text": runs.TEXT[32 * n : 32 * n + 32]} for s, n in expected
    ]
    assert main(["batch", runs.GPT, *settings, "max_seq_len=16", "--step", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == f"step 1  row 0  piece 1  {json.dumps(runs.TEXT[16:32])}"
    assert not Path("run").exists()
