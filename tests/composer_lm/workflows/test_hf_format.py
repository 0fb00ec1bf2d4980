"""Models in Hugging Face's format, on their way in and out."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.augment import augment
from composer_lm.workflows.export import export
from composer_lm.workflows.generate import generate
from composer_lm.workflows.predict import predict
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs

TEXTS = ["a", "bee", "a cow", "dog days", "eel", "fox"]
ONE_STEP = ["max_duration=1ba", "global_train_batch_size=2"]


def save(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def classify(base, run_dir, *overrides, classes=3, tokenizer="bytes"):
    rows = save("rows.jsonl", [{"text": text, "label": n % classes} for n, text in enumerate(TEXTS)])
    convert([rows], f"{run_dir}-data", tokenizer=tokenizer, seq_len=16, label_field="label", val_fraction=0)
    return bases.adapt(base, f"{run_dir}-data", run_dir, "model.name=hf_classifier", *ONE_STEP, *overrides)


def probabilities(model):
    predict(model, "rows.jsonl", "out.jsonl")
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    return torch.tensor([list(row["probabilities"].values()) for row in rows])


def test_an_export_and_its_adapter_score_packed_documents_as_the_run_did(base):
    texts = save("texts.jsonl", [{"text": text} for text in TEXTS * 3])
    convert([texts], "packed", tokenizer="bytes", seq_len=32, val_fraction=0.3)
    loss = bases.adapt(base("gpt2"), "packed", "run", "model.peft_config={r: 2}", *ONE_STEP)["metrics"]["val/loss"]
    for adapter in (False, True):
        export("run", "exported", overwrite=True, adapter=adapter)
        assert score("exported", "packed")["val/loss"] == pytest.approx(loss, abs=1e-5)
    bases.adapt("run", "packed", "next", "model.peft_config={r: 2}", "eval_first=true", *ONE_STEP)
    assert runs.series("next", "val/loss")[0] == pytest.approx(loss, abs=1e-5)
    export("next", "on-a-run", adapter=True)
    assert score("on-a-run", "packed")["val/loss"] == pytest.approx(runs.series("next", "val/loss")[-1], abs=1e-5)


def test_a_published_model_scores_each_exchange_alone(base):
    pairs = [{"prompt": "Say", "response": text} for text in TEXTS]
    for name, rows in {"forwards": pairs, "backwards": pairs[::-1]}.items():
        convert([save("pairs.jsonl", rows)], name, tokenizer="bytes", seq_len=64, val_fraction=0)
    assert score(base("gpt2"), "forwards", "train") == pytest.approx(score(base("gpt2"), "backwards", "train"))


def test_overwriting_removes_an_earlier_export_and_nothing_else(base):
    mine = ["models/other/model.safetensors", "model_scores.json"]
    stale = ["model-00001-of-00002.safetensors", "chat_template.jinja"]
    Path("out/models/other").mkdir(parents=True)
    for name in mine + stale:
        Path("out", name).touch()
    Path("out/README.md").write_text("A GPT2LMHeadModel, exported by composer-lm.")
    export(base("gpt2"), "out", overwrite=True)
    assert [name for name in mine + stale if Path("out", name).exists()] == mine


def test_generation_ends_at_any_of_the_models_stop_tokens(shards):
    base = bases.write_base("base", "gpt2", shards)
    settings = {"max_new_tokens": 3, "temperature": 0}
    assert "".join(generate(base, "Hi", **settings)) != "Hi"
    likeliest = int(load_model(base).network.logits(torch.tensor([list(b"Hi")]))[0, -1].argmax())
    GenerationConfig(eos_token_id=[256, likeliest]).save_pretrained(base)
    assert "".join(generate(base, "Hi", **settings)) == "Hi"


def test_augmenting_tells_of_texts_that_were_cut_off(base, caplog):
    Path("labels.txt").write_text("big  cat\n")
    augment(base("gpt2"), "labels.txt", 1, "new.jsonl", {}, seed=0, max_new_tokens=3)
    assert json.loads(Path("new.jsonl").read_text())["label"] == "big cat" and "their end: 1 of 1" in caplog.text


def test_a_stock_classifier_pads_its_batches_as_the_model_expects(shards):
    base = bases.write_base("base", "gpt2", shards)
    AutoTokenizer.from_pretrained(base, pad_token="Ā", padding_side="left").save_pretrained(base)
    classify(base, "run", tokenizer=base)
    export("run", "exported")
    batch = AutoTokenizer.from_pretrained("exported")(TEXTS, padding=True, return_tensors="pt")
    stock = AutoModelForSequenceClassification.from_pretrained("exported")
    assert_close(stock(**batch).logits.softmax(1), probabilities("run"))


def test_a_classifier_whose_texts_end_in_the_padding_token_keeps_our_head(shards):
    base = bases.write_base("base", "llama", shards)
    tokenizer = AutoTokenizer.from_pretrained(base)
    eos = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(["$A", eos], special_tokens=[(eos, 256)])
    tokenizer.save_pretrained(base)
    classify(base, "run", tokenizer=base)
    export("run", "exported")
    assert_close(probabilities("exported"), probabilities("run"))


def test_a_classifier_starts_from_another_with_other_classes(base):
    classify(base("bert"), "ours")
    export("ours", "our-export")
    classify("our-export", "stock", "model.pooling=stock")
    export("stock", "stock-export")
    classify("stock-export", "two", "model.pooling=stock", "optimizer.lr=0", classes=2)
    assert probabilities("two").shape == (6, 2)
    assert_close(*(load_model(run).network.encoder.base_model.state_dict() for run in ("stock", "two")))
    with pytest.raises(InputError, match=r"distillation.teacher: .* is a classifier"):
        runs.train("ours-data", "student", "distillation.teacher=ours", *ONE_STEP)
    with pytest.raises(InputError, match="its head alone"):
        classify(base("bert"), "frozen", "model.train=head", "algorithms.embeddings_first.duration=1ba")


def test_a_classifier_from_weights_alone_knows_its_padding_token(shards):
    base = bases.write_base("base", "gpt2", shards)
    edit("base/config.json", pad_token_id=None)
    classify(base, "first")
    classify(base, "second", "load_path=first", "load_weights_only=true", "optimizer.lr=0")
    export("second", "exported")
    assert_close(probabilities("exported"), probabilities("first"))


def test_weights_alone_bring_their_stop_tokens_and_their_own_embeddings_along(shards):
    base, lora = bases.write_base("base", "gpt2", shards), ["model.peft_config={r: 2}", *ONE_STEP, "eval_loader=[]"]
    GenerationConfig(eos_token_id=[256, 7]).save_pretrained(base)
    bases.adapt(base, shards, "first", *lora, "model.train=adapter_and_embeddings")
    bases.adapt(base, shards, "second", *lora, "load_path=first", "load_weights_only=true")
    export("second", "adapter", adapter=True)
    ours, exported = (load_model(name).network for name in ("second", "adapter"))
    assert_close(exported.state_dict(), ours.state_dict())
    assert ours.model.generation_config.eos_token_id == [256, 7]


def test_models_that_choose_no_single_label_are_refused(shards):
    with pytest.raises(InputError, match="an encoder with no classes"):
        load_model(bases.write_base("encoder", "bert", shards, auto_class=AutoModel))
    bases.write_base("tagger", "bert", shards, auto_class=AutoModelForSequenceClassification)
    edit("tagger/config.json", problem_type="multi_label_classification")
    with pytest.raises(InputError, match="several labels"):
        load_model("tagger")


@pytest.mark.parametrize("override", ["{n_positions: 32}", "{n_head: four}"])
def test_overrides_that_the_weights_do_not_fit_are_refused(base, shards, override):
    with pytest.raises(InputError, match="config_overrides"):
        bases.adapt(base("gpt2"), shards, "run", f"model.config_overrides={override}")


def test_an_adapter_on_a_random_base_is_not_exported_alone(base, shards):
    bases.adapt(base("gpt2"), shards, "run", "model.pretrained=false", "model.peft_config={r: 2}", *ONE_STEP)
    with pytest.raises(InputError, match="drawn at random"):
        export("run", "adapter", adapter=True)
