"""Classifying pairs of texts, class weights, and the columns that `predict` keeps."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight
from tokenizers import processors
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from composer_lm.workflows.export import export
from composer_lm.workflows.predict import predict
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs
from tests.chats import chat_tokenizer, write_rows

ROWS = [
    {"id": n, "premise": "ab" * (1 + n % 5), "hypothesis": "cde"[: 1 + n % 3], "label": "nyyy"[n % 4]} for n in range(8)
]
CLASSIFIER = [
    "model.name=hf_classifier",
    "model.pooling=stock",
    "max_duration=1ba",
    "optimizer.lr=0",
    "eval_loader=null",
]
CLASSIFIER += ["eval_interval=null", "model.config_overrides={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shards of pairs, a BERT whose tokenizer gives the second text a segment of its own, and the rows' file."""
    folder, tokenizer = tmp_path_factory.mktemp("pairs"), chat_tokenizer(None)
    marks = [("<s>", tokenizer.bos_token_id), ("[INST]", tokenizer.convert_tokens_to_ids("[INST]"))]
    pair = processors.TemplateProcessing("<s> $A [INST]", "<s> $A [INST] $B:1 [INST]:1", marks)
    tokenizer.backend_tokenizer.post_processor = pair
    tokenizer.save_pretrained(folder / "tokenizer")
    file, shards = write_rows(folder / "rows.jsonl", ROWS), str(folder / "shards")
    convert([file], shards, tokenizer=str(folder / "tokenizer"), seq_len=12, label_field="label", val_fraction=0)
    return shards, bases.write_base(folder / "bert", "bert", shards, auto_class=AutoModel), file


def test_pairs_are_trained_with_their_class_weights_and_predicted_as_plain_transformers_does(data, caplog):
    shards, base, file = data
    bases.adapt(base, shards, "run", *CLASSIFIER, "model.class_weights=balanced", "model.label_smoothing=0.1")
    assert "pipeline" not in caplog.text
    export("run", "exported")
    texts = [[row[name] for row in ROWS] for name in ("premise", "hypothesis")]
    inputs = AutoTokenizer.from_pretrained("exported")(*texts, padding=True, truncation=True, return_tensors="pt")
    assert inputs["token_type_ids"].any()
    logits = AutoModelForSequenceClassification.from_pretrained("exported")(**inputs).logits
    true = torch.tensor(["ny".index(row["label"]) for row in ROWS])
    weights = torch.tensor(compute_class_weight("balanced", classes=true.unique().numpy(), y=true.numpy())).float()
    losses = F.cross_entropy(logits, true, reduction="none", label_smoothing=0.1)
    assert runs.series("run", "train/loss") == pytest.approx([(losses * weights[true]).mean().item()])

    for model in ("run", "exported"):
        predict(model, file, "out.jsonl")
        found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
        assert [row["probabilities"]["y"] for row in found] == pytest.approx(logits.softmax(1)[:, 1].tolist())
    Path("pairs.csv").write_text(f"id,premise,hypothesis\n0,{texts[0][0]},{texts[1][0]}\n")
    predict("run", "pairs.csv", "first.jsonl")
    assert json.loads(Path("first.jsonl").read_text())["probabilities"] == pytest.approx(found[0]["probabilities"])
    best = pipeline("text-classification", "exported", device="cpu")({"text": texts[0][0], "text_pair": texts[1][0]})
    assert best["score"] == pytest.approx(max(found[0]["probabilities"].values()))
    with pytest.raises(InputError, match="classifies pairs"):
        predict("exported", file, "out.jsonl", text_field="premise")


def test_predict_keeps_the_other_columns_and_a_head_that_no_pipeline_has_gets_a_warning(data, caplog):
    shards, base, _ = data
    bases.adapt(base, shards, "run", *CLASSIFIER, "model.pooling=mean", "model.class_weights={n: 2}")
    assert "will not load in transformers.pipeline. For an export that does, set model.pooling=stock" in caplog.text
    rows = [{"a": "x", "b": "y", "label": "n", "=note": "=1+1", "cost": -1.5}, {"a": "z", "b": "w", "tags": ["p"]}]
    predict("run", write_rows(Path("new.jsonl"), rows), "out.csv", text_field="a", text_pair_field="b")
    header, first, second = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["text", "text_pair", "label", "probabilities", "input_label", "'=note", "cost", "tags"]
    assert (first[:2], first[4:], second[4:]) == (["x", "y"], ["n", "'=1+1", "-1.5", ""], ["", "", "", '["p"]'])


def test_a_weight_for_no_label_is_refused(data):
    with pytest.raises(InputError, match="class_weights names 'yes'"):
        bases.adapt(data[1], data[0], "run", *CLASSIFIER, "model.class_weights={'yes': 2}")
