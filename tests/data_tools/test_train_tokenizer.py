import pytest
from transformers import AutoTokenizer

from composer_lm.cli import main
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import full_fingerprint
from data_tools.train_tokenizer import train_tokenizer
from tests.data_tools.converting import contents, run, write_jsonl, write_pairs


def test_one_tokenizer_learns_from_every_source_and_converts_each(tmp_path, out):
    text = write_jsonl(tmp_path / "a.jsonl", ["zebra zebra zebra"] * 20)
    pairs = write_pairs(tmp_path / "b.jsonl", [("Größe Größe", " Größe")] * 20)
    flags = ["--tokenizer", "bpe:275", "--chat-template", "chatml", "--out", str(out)]
    assert main(["tokenizer", str(text), str(pairs), *flags]) == 0
    plain = AutoTokenizer.from_pretrained(out)
    assert len(plain.encode(" zebra Größe")) == 2 and "<|im_start|>" in plain.chat_template
    assert not list(out.rglob("*.mds"))
    assert run(pairs, tmp_path / "shards", tokenizer=str(out)).tokenizer.vocab_size == len(plain)


def test_it_is_the_tokenizer_that_a_conversion_trains(corpus, out, s3):
    trained = train_tokenizer([str(corpus)], s3, tokenizer="bpe:300")
    assert full_fingerprint(trained) == run(corpus, out, tokenizer="bpe:300", val_fraction=0).tokenizer.full_fingerprint
    assert contents(s3) == contents(out / "tokenizer")


def test_only_a_tokenizer_is_replaced_and_only_on_request(corpus, tmp_path, out):
    train_tokenizer([str(corpus)], str(out), tokenizer="bpe:300", chat_template="chatml")
    for folder, name, message in [
        (out, "chars", "--overwrite"),
        (tmp_path, "chars", "other files"),
        (out, "bytes", "not trained"),
    ]:
        with pytest.raises(InputError, match=message):
            train_tokenizer([str(corpus)], str(folder), tokenizer=name)
    train_tokenizer([str(corpus)], str(out), tokenizer="chars", overwrite=True)
    assert AutoTokenizer.from_pretrained(out).chat_template is None
