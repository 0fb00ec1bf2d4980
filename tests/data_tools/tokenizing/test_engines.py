import sys
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_tools.common.records import Document, LongText
from data_tools.common.storage import Store
from data_tools.output.journal import Journal
from data_tools.tokenizing import engines
from data_tools.tokenizing.dialogues import DialogueEncoder
from data_tools.tokenizing.encoding import Encoder
from data_tools.tokenizing.tokenizer import load_tokenizer
from tests.data_tools.converting import DOCUMENTS, contents, run, write_jsonl, write_pairs

pytestmark = pytest.mark.usefixtures("small_shards_and_batches")
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_fast_engine_gives_hugging_faces_shards(corpus, out, tmp_path, monkeypatch):
    pytest.importorskip("gigatoken")
    assert run(corpus, tmp_path / "plain", tokenizer=GPT2).engine == "tokenizers"
    monkeypatch.setattr(engines, "FAST_ENGINE_MIN_BYTES", 0)
    assert run(corpus, out, tokenizer=GPT2).engine == "gigatoken"
    assert contents(out / "train") == contents(tmp_path / "plain/train")


@pytest.mark.parametrize(("trigger", "message"), [("Hello", "Not tokenizing with wrong"), ("late", "Starting again")])
def test_nothing_is_kept_of_a_wrong_engine(tmp_path, out, monkeypatch, notes, trigger, message):
    def wrong(description):
        right = engines.hugging_face(description)
        return lambda texts: [ids + (trigger in text) for text, ids in zip(texts, right(texts), strict=True)]

    source = write_jsonl(tmp_path / "a.jsonl", ["late", *DOCUMENTS, *["late " * 20] * 20])
    run(source, tmp_path / "plain")
    monkeypatch.setattr(engines, "FAST_ENGINE_MIN_BYTES", 0)
    monkeypatch.setattr(engines, "FAST_ENGINES", {"wrong": wrong})
    run(source, out)
    assert message in notes.text
    assert contents(out) == contents(tmp_path / "plain")


def test_engines_that_cannot_be_imported_are_passed_over(corpus, out, monkeypatch, notes):
    monkeypatch.setattr(engines, "FAST_ENGINE_MIN_BYTES", 0)
    for name in engines.FAST_ENGINES:
        monkeypatch.setitem(sys.modules, name, None)
    assert run(corpus, out).engine == "tokenizers"
    assert "Not tokenizing with gigatoken" in notes.text


def test_a_journal_that_names_a_dropped_engine_starts_again(corpus, tmp_path, out, notes):
    manifest = run(corpus, tmp_path / "whole")
    settings = dict(takewhile(lambda item: item[0] != "text_field", manifest.settings.items()))
    Journal(settings, manifest.tokenizer.full_fingerprint, "dropped").write(Store(str(out)))
    run(corpus, out)
    assert "Starting again without dropped" in notes.text
    assert contents(out) == contents(tmp_path / "whole")


def test_a_long_text_has_the_ids_of_the_whole_and_comes_in_small_batches():
    tokenizer, text = load_tokenizer(GPT2), "\n".join(DOCUMENTS[:200])
    encoder = Encoder(tokenizer)
    record = LongText(lambda: (text[start : start + 77] for start in range(0, len(text), 77)))
    ids = [encoder.encode(batch).ids for batch in encoder.batches([Document("train", record)])]
    assert np.concatenate(ids).tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert max(map(len, ids)) < 1000


@pytest.fixture(scope="module")
def smol_engines():
    pytest.importorskip("gigatoken")
    description = engines.description_of(load_tokenizer(SMOL))
    return engines.start("gigatoken", description), engines.hugging_face(description)


@given(st.lists(st.sampled_from([*" \n\t\x04.'aé12½٣", "  ", "'s", "the", "<|im_end|>"])).map("".join))
@settings(max_examples=300)
def test_single_digits_and_missing_bytes_get_hugging_faces_ids(smol_engines, text):
    engines.compare(*smol_engines, [text])


@pytest.mark.parametrize("kind", ["chats", "pairs"])
def test_dialogues_on_the_fast_engine_have_the_same_ids_and_targets(tmp_path, out, monkeypatch, kind):
    pytest.importorskip("gigatoken")
    said = [(text, answer) for text in DOCUMENTS[::20] + engines.PROBES for answer in ("\n 🙂 12", "é<|im_end|>")]
    source = write_pairs(tmp_path / "a.jsonl", said)
    flags = {"tokenizer": SMOL, "seq_len": 512, "pair_format": "chat" if kind == "chats" else "plain", "workers": 1}
    run(source, tmp_path / "plain", val_fraction=0, **flags)
    monkeypatch.setattr(engines, "FAST_ENGINE_MIN_BYTES", 0)
    fast, encode_fast = [], DialogueEncoder._encode_fast
    monkeypatch.setattr(DialogueEncoder, "_encode_fast", lambda *given: fast.append(encode_fast(*given)) or fast[-1])
    assert run(source, out, val_fraction=0, **flags).engine == "gigatoken"
    assert sum(map(bool, fast)) > len(said) / 2
    assert contents(out / "train") == contents(tmp_path / "plain/train")
