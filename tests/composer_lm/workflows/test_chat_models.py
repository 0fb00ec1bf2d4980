"""From a base model to a chat model, and the tokens with which a model is trained and served."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from composer_lm.models.generation import encode_prompt, sample
from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.export import export
from composer_lm.workflows.generate import generate
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs
from tests.chats import as_format_1, assistant, save_tokenizer, user, write_rows

CHAT = [user("fox"), assistant("runs")]


def convert_chats(tokenizer):
    file = write_rows(Path("chats.jsonl"), [{"messages": CHAT}] * 16)
    convert([file], "chats", tokenizer=tokenizer, seq_len=32, val_fraction=0, chat_template="chatml")
    return "chats"


def test_a_run_becomes_a_chat_model_that_stops_at_the_end_of_its_turn(finished, shards):
    chats = convert_chats(f"{shards}/tokenizer")
    with pytest.raises(InputError, match=r"2 more tokens.*embedding_init=extend"):
        bases.adapt(finished, chats, "run")
    settings = ["model.embedding_init=extend", "optimizer.lr=0.02", "max_duration=40ba", "save_interval=40ba"]
    bases.adapt(finished, chats, "run", *settings)
    assert "".join(generate("run", "fox", chat=True, temperature=0, max_new_tokens=9)) == "runs"
    export("run", "exported")
    (answer,) = pipeline("text-generation", "exported", device="cpu")(CHAT[:1], do_sample=False, max_new_tokens=9)
    assert answer["generated_text"] == CHAT


def test_extend_keeps_every_trained_row_and_the_old_tokens_logits(base):
    bases.adapt(
        base("llama"),
        convert_chats(base("llama")),
        "run",
        "model.embedding_init=extend",
        "optimizer.lr=0",
        "max_duration=1ba",
    )
    before, after = AutoModelForCausalLM.from_pretrained(base("llama")), load_model("run").network.to_hf()
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        assert torch.equal(new[: len(old)], old)
    ids = torch.arange(20)[None]
    logits = after(ids).logits
    assert logits.size(-1) == 259 and (logits[..., 257:].amax(-1) < before(ids).logits.amax(-1)).all()


def test_extend_refuses_another_vocabulary(base):
    shards = runs.write_corpus(Path("other"), tokenizer="chars")
    with pytest.raises(InputError, match="under the same ids"):
        bases.adapt(base("llama"), shards, "run", "model.embedding_init=extend")


@pytest.fixture
def with_bos(tmp_path):
    """A base whose tokenizer adds a BOS, and shards of it."""
    shards = runs.write_corpus(tmp_path / "corpus", tokenizer=save_tokenizer(tmp_path / "tokenizer", adds_bos=True))
    return bases.write_base(tmp_path / "base", "llama", shards), shards


def test_generation_and_evaluation_begin_with_the_bos_as_transformers_does(with_bos):
    folder, _ = with_bos
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("the fox", return_tensors="pt")["input_ids"]
    expected = plain.generate(ids, max_new_tokens=6, do_sample=False, attention_mask=torch.ones_like(ids))[0, 1:]
    assert "".join(generate(folder, "the fox", temperature=0, max_new_tokens=6)) == tokenizer.decode(expected)
    assert encode_prompt(tokenizer, "<s>a") == encode_prompt(tokenizer, "a") == [tokenizer.bos_token_id, 97]

    convert([write_rows(Path("one.jsonl"), [{"text": "the fox"}])], "one", tokenizer=folder, seq_len=32, val_fraction=0)
    whole = torch.cat([ids, torch.tensor([[256]])], dim=1)
    for documents in (False, True):
        loss = score(folder, "one", "train", documents=documents)["train/loss"]
        assert loss == pytest.approx(plain(whole, labels=whole).loss.item(), rel=1e-5)


def test_a_long_text_is_always_read_from_its_bos(finished, monkeypatch):
    network, firsts = load_model(str(finished)).network, []
    logits = network.logits
    monkeypatch.setattr(
        network, "logits", lambda ids, cache: firsts.append(ids[0, :-1][:1].tolist()) or logits(ids, cache)
    )
    assert len(list(sample(network, [7, *range(40, 90)], max_new_tokens=40, bos_id=7, seed=0))) == 40
    assert list(filter(None, firsts)) == [[7]] * 4


def test_training_and_evaluation_warn_of_released_shards_without_the_bos(with_bos, caplog):
    folder, shards = with_bos
    convert([str(Path(shards).with_name("train.txt"))], "old", tokenizer=folder, seq_len=32, bos="never")
    score(folder, "old")
    assert "BOS" not in caplog.text
    as_format_1("old")
    score(folder, "old")
    bases.adapt(folder, "old", "run", "max_duration=1ba")
    assert caplog.text.count("do not begin with the BOS, <s>") == 2


def test_cutting_rows_of_dialogues_gets_a_warning(shards, caplog):
    runs.train(convert_chats(f"{shards}/tokenizer"), "run", "max_seq_len=16", "max_duration=1ba")
    assert "without their prompts" in caplog.text
    export("run", "exported")
    assert json.loads(Path("exported/generation_config.json").read_text())["eos_token_id"] == [258, 256]
