import csv
import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from composer_lm.cli import main
from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.export import export
from composer_lm.workflows.predict import predict
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs

LABELS = ["ant", "bee", "cow", "rare"]


def examples(count, seed, labels):
    """A text leans to its label's letters."""
    draw = random.Random(seed)
    chosen = draw.choices(labels, k=count)
    return [{"text": "".join(draw.choices(label + "abc", k=draw.randint(2, 14))), "label": label} for label in chosen]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """No batch size but 1 divides the 23 test rows, which lack one class."""
    folder = tmp_path_factory.mktemp("labelled")
    for name, rows in {"train": examples(90, 0, LABELS), "test": examples(23, 1, LABELS[:3])}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"tokenizer": "bytes", "seq_len": 24, "label_field": "label", "val_count": 13}
    convert([str(folder / "train.jsonl")], str(folder / "shards"), test=[str(folder / "test.jsonl")], **flags)
    return folder


def classifying(base, data, run_dir, *overrides):
    return bases.adapting(
        base, str(data / "shards"), run_dir, "model.name=hf_classifier", "optimizer.lr=0.005", *overrides
    )


def classify(*arguments):
    return runs.fit(runs.GPT, classifying(*arguments))


def predicted(model, data, **options):
    predict(model, str(data / "test.jsonl"), "predicted.jsonl", **options)
    return [json.loads(line) for line in Path("predicted.jsonl").read_text().splitlines()]


def probabilities(rows):
    return torch.tensor([[row["probabilities"][label] for label in LABELS] for row in rows])


def by_scikit_learn(rows):
    true, ours = [row["label"] for row in examples(23, 1, LABELS[:3])], [row["label"] for row in rows]
    scores = {
        "loss": metrics.log_loss(true, probabilities(rows), labels=LABELS),
        "accuracy": metrics.accuracy_score(true, ours),
    }
    for average in ("micro", "macro", "weighted"):
        values = metrics.precision_recall_fscore_support(true, ours, average=average, zero_division=0)
        scores |= {
            f"{name}_{average}": value for name, value in zip(("precision", "recall", "f1"), values, strict=False)
        }
    return pytest.approx({f"test/{name}": value for name, value in scores.items()}, abs=1e-5)


def scores_of_test(run_dir):
    return {name: value for name, value in runs.summary(run_dir)["metrics"].items() if name.startswith("test/")}


@pytest.mark.faults
def test_metrics_equal_scikit_learns_on_any_ranks_and_batch_size(base, data, tmp_path):
    best = ["save_best.monitor=val/f1_macro", "train_loader.drop_last=false"]
    sizes = {"fsdp": ["device_eval_batch_size=4"], "ddp": ["device_eval_batch_size=1", "fsdp_config=null"]}
    runs.train_on_ranks(
        2, [classifying(base("bert"), data, name, *best, *more) for name, more in sizes.items()], tmp_path
    )
    for size in (1, 5):
        classify(base("bert"), data, f"one-{size}", *best, f"device_eval_batch_size={size}")
    for name in ("fsdp", "ddp", "one-1", "one-5"):
        rows = predicted(name, data, batch_size=1 if name == "one-1" else 7)
        assert len({row["label"] for row in rows}) > 1 and scores_of_test(name)["test/accuracy"] < 1
        assert scores_of_test(name) == by_scikit_learn(rows) == score(name, str(data / "shards"), "test")
        assert runs.summary(name)["best"]["value"] == max(runs.series(name, "val/f1_macro"))
        classes, pairs = (runs.tables(name, f"test/{table}")[10] for table in ("classes", "most confused"))
        assert sum(row[-1] for row in classes) == 23
        assert sum(row[-1] for row in pairs) == round(23 * (1 - scores_of_test(name)["test/accuracy"]))
        assert "test/most confused" in Path(name, "report.html").read_text()


def test_the_tokens_trained_on_are_the_texts_own_without_padding(base, data):
    summary = classify(base("bert"), data, "run", "max_duration=1ep", "train_loader.drop_last=false")
    assert summary["tokens"] == json.loads((data / "shards/manifest.json").read_text())["splits"]["train"]["tokens"]


@pytest.mark.parametrize("pooling", ["first", "mean", "last", "attention"])
def test_each_pooling_is_its_formula_and_ignores_padding(base, data, pooling):
    classify(
        base("bert"),
        data,
        "run",
        f"model.pooling={pooling}",
        "model.hidden_sizes=[8]",
        "model.layer_norm=true",
        "model.train=head",
        "max_duration=2ba",
    )
    export("run", "exported")
    rows, head, encoder = (
        predicted("exported", data),
        load_model("run").network.head,
        AutoModel.from_pretrained(base("bert")),
    )
    for row, ours in zip(rows, probabilities(rows), strict=True):
        states = encoder(torch.tensor([list(row["text"].encode())])).last_hidden_state[0]
        if pooling == "attention":
            pooled = (head.queries.weight @ states.T).softmax(1) @ states
        else:
            pooled = {"first": states[0], "mean": states.mean(0), "last": states[-1]}[pooling]
        logits = head.out(F.gelu(head.hidden[2](head.hidden[0](pooled))))
        assert_close(ours, (logits.diagonal() if pooling == "attention" else logits).softmax(0))


@pytest.mark.parametrize("kind", ["bert", "llama", "our run"])
def test_a_stock_export_gives_our_probabilities(base, finished, data, kind):
    source = finished if kind == "our run" else base(kind)
    classify(source, data, "run", "max_duration=2ba", *["model.pooling=stock"] * (kind == "bert"))
    assert export("run", "exported").endswith("ForSequenceClassification")
    rows = predicted("run", data)
    batch = AutoTokenizer.from_pretrained("exported")([row["text"] for row in rows], padding=True, return_tensors="pt")
    stock = AutoModelForSequenceClassification.from_pretrained("exported")
    assert list(stock.config.id2label.values()) == LABELS
    assert_close(stock(**batch).logits.softmax(1), probabilities(rows))
    assert_close(probabilities(predicted("exported", data)), probabilities(rows))


def test_a_classifier_resumes_exactly_and_its_microbatches_change_nothing(base, data):
    classify(base("bert"), data, "run", "model.label_smoothing=0.1")
    classify(
        base("bert"),
        data,
        "resumed",
        "model.label_smoothing=0.1",
        "load_path=run",
        "load_which=5",
        "test_checkpoint=last",
    )
    assert runs.series("resumed", "train/loss") == runs.series("run", "train/loss")
    for size in (3, 8):
        classify(base("llama"), data, size, f"device_train_microbatch_size={size}")
    assert runs.series("3", "train/loss") == pytest.approx(runs.series("8", "train/loss"), abs=1e-5)


def test_csv_output_keeps_every_row_and_holds_no_formula(base, data):
    classify(base("llama"), data, "run", "max_duration=1ba")
    texts = ["=1+1", "", "@SUM(A1)", " -2+3", 'a "b",\nc', "long " * 20]
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert main(["predict", "run", "in.jsonl", "--out", "out.csv"]) == 0
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'=1+1", "", "'@SUM(A1)", "' -2+3", *texts[4:]]
    assert all(sum(json.loads(row["probabilities"]).values()) == pytest.approx(1) for row in rows)
    assert main(["predict", "run", "in.jsonl", "--out", "in.jsonl"]) == main(["generate", "run"]) == 2


def test_a_classifier_refuses_shards_without_labels(base, shards):
    with pytest.raises(InputError, match="--label-field"):
        bases.adapt(base("bert"), shards, "run", "model.name=hf_classifier")


def test_a_causal_model_learns_label_to_text_and_writes_rows_that_convert_reads(base, data):
    bases.adapt(base("gpt2"), str(data / "shards"), "run", "test_checkpoint=last")
    export("run", "exported", "last")
    model, nll, count = AutoModelForCausalLM.from_pretrained("exported"), 0, 0
    for row in examples(23, 1, LABELS[:3]):
        ids, start = torch.tensor([*f"{row['label']}\n{row['text']}".encode(), 256]), len(row["label"]) + 1
        nll += F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum").item()
        count += len(ids) - start
    assert scores_of_test("run")["test/loss"] == pytest.approx(nll / count, abs=1e-5)

    Path("labels.txt").write_text("ant\r\nbee\r\n")
    flags = ["--prompts", "labels.txt", "--count", "3", "--out", "new.jsonl", "--max-new-tokens", "6", "--seed", "1"]
    assert main(["generate", "run", *flags]) == 0
    rows = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    assert ([row["label"] for row in rows], len({row["text"] for row in rows})) == (["ant"] * 3 + ["bee"] * 3, 6)
    both = convert([str(data / "train.jsonl"), "new.jsonl"], "both", tokenizer="bytes", seq_len=24, label_field="label")
    assert sum(split.rows for split in both.splits.values()) == 96
