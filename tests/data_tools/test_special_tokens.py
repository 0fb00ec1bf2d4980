"""The BOS, special tokens that a text spells out, and what counts as the same tokenizer."""

import json

import numpy as np
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.inspection import read_masks
from data_tools.output.shards import read_tokens
from data_tools.tokenizing.dialogues import STARTS_DOCUMENT
from data_tools.tokenizing.tokenizer import load_tokenizer
from tests.chats import as_format_1, assistant, chat_tokenizer, save_tokenizer, user, write_rows
from tests.data_tools.converting import documents_in, run, write_jsonl, write_pairs

TEXTS = ["one " * 300, "two", "three " * 200]
BOS, EOS = chat_tokenizer().bos_token_id, 256


def stored(out, manifest, column="tokens"):
    return np.concatenate([shard[column] for shard in read_tokens(Store(str(out)), "train", manifest)]).tolist()


@pytest.mark.usefixtures("small_shards_and_batches")
@pytest.mark.parametrize(
    ("adds_bos", "flag", "has_bos"), [(1, "auto", 1), (0, "auto", 0), (1, "never", 0), (0, "always", 1)]
)
def test_documents_begin_as_the_saved_tokenizer_begins_a_text(tmp_path, out, adds_bos, flag, has_bos):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", adds_bos=adds_bos)
    manifest = run(write_jsonl(tmp_path / "a.jsonl", TEXTS), out, tokenizer=tokenizer, bos=flag, val_fraction=0)
    assert stored(out, manifest) == [i for text in TEXTS for i in [*[BOS] * has_bos, *text.encode(), EOS]]
    assert manifest.tokenizer.bos_id == (BOS if has_bos else None)
    assert AutoTokenizer.from_pretrained(out / "tokenizer")("a")["input_ids"] == [*[BOS] * has_bos, 97]
    assert documents_in(out, "train") == TEXTS


def test_a_pair_gets_the_bos_and_a_chat_only_what_its_template_writes(tmp_path, out):
    flags = {"tokenizer": save_tokenizer(tmp_path / "tokenizer", adds_bos=True), "val_fraction": 0, "overwrite": True}
    run(write_pairs(tmp_path / "a.jsonl", [("a", "b")]), out, **flags)
    assert next(read_masks(str(out), "train")) == {"text": "<s>ab<|endoftext|>", "targets": ["b<|endoftext|>"]}
    chat = write_rows(tmp_path / "b.jsonl", [{"messages": [user("a"), assistant("b")]}])
    for more, start in [({}, "<|im_start|>"), ({"bos": "always"}, "<s><|im"), ({"chat_template": "chatml"}, "<s><|im")]:
        run(chat, out, **flags, **more)
        assert next(read_masks(str(out), "train"))["text"].startswith(start)


def test_a_bos_that_is_also_the_eos_ends_no_document(tmp_path, out):
    flags = {"tokenizer": "openai-community/gpt2", "bos": "always", "val_fraction": 0}
    manifest = run(write_jsonl(tmp_path / "a.jsonl", ["a", "b"]), out, **flags)
    assert stored(out, manifest) == [50256, 64, 50256, 50256, 65, 50256]
    assert [flag & STARTS_DOCUMENT > 0 for flag in stored(out, manifest, "flags")] == [True, False, False] * 2
    assert (documents_in(out, "train"), manifest.splits["train"].documents) == (["a", "b"], 2)
    assert load_tokenizer(str(out / "tokenizer"))("a")["input_ids"] == [50256, 64]


def test_spelled_special_tokens_are_counted_and_a_flag_keeps_them(tmp_path, out, notes):
    texts = ["<s>a<|endoftext|>b<|endoftext|>", "c"]
    flags = {"tokenizer": save_tokenizer(tmp_path / "tokenizer", adds_bos=True), "val_fraction": 0, "overwrite": True}
    manifest = run(write_jsonl(tmp_path / "a.jsonl", texts), out, **flags)
    assert stored(out, manifest) == [i for text in texts for i in [BOS, *text.encode(), EOS]]
    assert manifest.spelled_special_tokens == {"<s>": 1, "<|endoftext|>": 2} and "--keep-special-tokens" in notes.text
    manifest = run(tmp_path / "a.jsonl", out, keep_special_tokens=True, **flags)
    assert stored(out, manifest) == [BOS, 97, EOS, 98, EOS, BOS, 99, EOS]
    assert np.flatnonzero(np.array(stored(out, manifest, "flags")) & STARTS_DOCUMENT).tolist() == [0, 5]


def test_new_special_tokens_follow_the_old_ones(tmp_path, out):
    flags = {"special_tokens": ["<|tool|>"], "keep_special_tokens": True, "val_fraction": 0}
    manifest = run(write_jsonl(tmp_path / "a.jsonl", ["a<|tool|>"]), out, **flags)
    assert (stored(out, manifest), manifest.tokenizer.vocab_size) == ([97, 257, EOS], 258)
    assert load_tokenizer(str(out / "tokenizer")).decode([97, 257], skip_special_tokens=True) == "a"


def another_template(tokenizer):
    tokenizer.chat_template = "{{ messages }}"


def another_normaliser(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


def fewer_merges(tokenizer):
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    description["model"]["merges"].pop()
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer).from_str(json.dumps(description)).model


@pytest.mark.parametrize("change", [another_template, another_normaliser, fewer_merges])
def test_a_tokenizer_that_changes_in_more_than_its_vocabulary_makes_another_conversion(corpus, tmp_path, out, change):
    run(corpus, tmp_path / "first", tokenizer="bpe:300")
    folder = str(tmp_path / "first/tokenizer")
    before = run(corpus, out, tokenizer=folder).tokenizer
    change(tokenizer := load_tokenizer(folder))
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match=r"has changed.*--overwrite"):
        run(corpus, out, tokenizer=folder)
    after = run(corpus, out, tokenizer=folder, overwrite=True).tokenizer
    assert after.fingerprint == before.fingerprint and after.full_fingerprint != before.full_fingerprint


def test_released_shards_without_the_bos_stay_with_a_warning(corpus, tmp_path, out, notes):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", adds_bos=True)
    run(corpus, out, tokenizer=tokenizer, bos="never")
    as_format_1(out)
    assert run(corpus, out, tokenizer=tokenizer).format_version == 1
    assert "without the BOS" in notes.text
    with pytest.raises(InputError, match="bos was never, is always"):
        run(corpus, out, tokenizer=tokenizer, bos="always")
