"""However a corpus is divided, it gives the documents, lines and shards of the whole."""

import json
import random

import numpy as np
import pytest
from streaming import LocalDataset
from transformers import AutoTokenizer

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.filters import chunks
from data_tools.inputs import parts, plain_text
from data_tools.tokenizing import batches
from data_tools.train_tokenizer import train_tokenizer
from tests.data_tools.converting import contents, documents_in, prose, read_jsonl, run, write_jsonl

GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize("size", [7, 16, 61, 10_000])
def test_spans_of_any_size_give_each_line_once_with_its_number(tmp_path, out, monkeypatch, notes, size):
    monkeypatch.setattr(parts, "PART_BYTES", (size, size))
    draw = random.Random(size)
    texts = ["first", *("é" * draw.randint(1, 30) for _ in range(12))]
    # Only the first row says which column holds the text.
    lines = [
        json.dumps({"body": text} | ({"text": "no"} if number else {}), ensure_ascii=False)
        for number, text in enumerate(texts)
    ]
    lines[5:5] = ["", "{broken", '{"body": "x"}']
    (source := tmp_path / "a.jsonl").write_text("\r\n".join(lines), "utf-8-sig", newline="")
    with pytest.raises(InputError, match=r"a.jsonl, line 7: it is not valid JSON"):
        run(source, out, workers=1)
    run(source, out, val_fraction=0, skip_bad=True, dedup=True, min_length=2, rejects=tmp_path / "r.jsonl", workers=1)
    assert documents_in(out, "train") == [text for text in dict.fromkeys(texts) if len(text) > 1]
    assert "a.jsonl, line 7" in notes.text
    rejects = read_jsonl(tmp_path / "r.jsonl")
    assert rejects and all(json.loads(lines[row["line"] - 1])["body"] == row["text"] for row in rejects)


def test_each_part_of_an_object_is_fetched_once_and_nothing_is_downloaded_whole(s3, out, proxy, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", (2**20, 2**20))
    monkeypatch.setattr(Store, "download", None)
    texts, ranges = [prose(seed, 2000) for seed in range(300)], []
    (Store(s3) / "a.jsonl").write(data := "".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    proxy.rule = lambda method, _: ranges.append(proxy.current.headers["Range"]) if method == "GET" else None
    run(f"{s3}/a.jsonl", out, val_fraction=0, seq_len=4096, workers=2)
    assert documents_in(out, "train") == texts
    asked = [[int(end) for end in each[6:].split("-")] for each in ranges if each]
    assert max(last - first for first, last in asked) <= 2**20 < len(data) / 2


def test_the_end_of_a_token_budget_does_not_depend_on_the_parts(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", map(prose, range(60)))
    train_tokenizer([str(source)], name := str(tmp_path / "bpe"), tokenizer="bpe:600")
    for budget in range(500, 508):
        digests = set()
        for size in (1000, 10**6):
            monkeypatch.setattr(parts, "PART_BYTES", (size, size))
            manifest = run(source, tmp_path / "out", tokenizer=name, max_tokens=budget, workers=1, overwrite=True)
            digests.add(manifest.settings["input_digest"])
        assert len(digests) == 1


def test_a_first_span_without_a_usable_row_can_be_skipped(tmp_path, out, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", (20, 20))
    (source := tmp_path / "a.jsonl").write_text('{"meta": 1}\n' * 4 + '{"text": "a"}\n')
    assert run(source, out, skip_bad=True, val_fraction=0, workers=1).bad_records == 4


def test_a_budget_leaves_later_parts_unread(tmp_path, out, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", (5000, 5000))
    read, read_groups = [], parts.read_groups
    monkeypatch.setattr(
        "data_tools.filters.screening.read_groups", lambda *given: read.append(1) or read_groups(*given)
    )
    (tmp_path / "in").mkdir()
    for number in range(100):
        (tmp_path / f"in/{number:03}.txt").write_text(prose(number // 2))
    run(tmp_path / "in", out, max_documents=5, dedup=True, val_fraction=0, workers=1)
    assert documents_in(out, "train") == [prose(number) for number in range(5)]
    assert len(read) < 15


@pytest.mark.parametrize("flags", [{}, {"max_tokens": 1200, "bos": "always"}])
@pytest.mark.parametrize(
    "text", [prose(1, 1500), prose(2, 200) + "é" * 3000 + prose(3, 500), "ab" * 3000], ids=["prose", "gap", "no-cut"]
)
def test_the_windows_of_a_long_document_give_the_shards_of_the_whole(tmp_path, out, monkeypatch, text, flags):
    (source := tmp_path / "a.txt").write_text(text, "utf-8")
    train_tokenizer([str(source)], name := str(tmp_path / "bpe"), tokenizer="bpe:300")
    AutoTokenizer.from_pretrained(name, bos_token="<s>").save_pretrained(name)
    flags = flags | {"tokenizer": name, "val_fraction": 0.3, "workers": 1}
    run(source, tmp_path / "whole", **flags)
    monkeypatch.setattr(plain_text, "LONG_TEXT", 100)
    monkeypatch.setattr(chunks, "PIECE_UNITS", 1100)
    monkeypatch.setattr(batches, "PIECE_CHARACTERS", 400)
    run(source, out, **flags)
    assert contents(out) == contents(tmp_path / "whole")


def test_the_windows_of_a_token_file_give_its_ids(tmp_path, out, monkeypatch):
    monkeypatch.setattr(chunks, "PIECE_UNITS", 100)
    (ids := np.array([*range(99), 50256] * 5 + [7] * 50, np.uint16)).tofile(tmp_path / "train.bin")
    manifest = run(tmp_path / "train.bin", out, tokenizer=GPT2, seq_len=55, val_fraction=0, workers=2)
    assert np.concatenate([row["tokens"] for row in LocalDataset(str(out / "train"))]).tolist() == ids.tolist()
    assert manifest.splits["train"].document_tokens == {"min": 50, "median": 100, "p95": 100, "max": 100}
