import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from streaming import LocalDataset
from transformers import AutoTokenizer

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.inspection import cat, inspect_shards
from data_tools.tokenizing.dialogues import STARTS_DOCUMENT
from data_tools.tokenizing.tokenizer import fingerprint, stored_tokenizer
from data_tools.tokenizing.vocabularies import character_tokenizer
from tests.data_tools.converting import DOCUMENTS, contents, documents_in, run, write_jsonl, write_pairs

pytestmark = pytest.mark.usefixtures("small_shards_and_batches")


@pytest.mark.parametrize("tokenizer", ["bytes", "chars", "bpe:300", "openai-community/gpt2"])
def test_streaming_reads_the_ids_of_the_plain_tokenizer_and_cat_the_documents(corpus, out, tokenizer):
    manifest = run(corpus, out, tokenizer=tokenizer, val_fraction=0)

    plain = AutoTokenizer.from_pretrained(out / "tokenizer", split_special_tokens=True)
    ids = [i for text in DOCUMENTS for i in [*plain.encode(text), plain.eos_token_id]]
    dataset = LocalDataset(str(out / "train"))
    rows = [dataset[i] for i in range(len(dataset))]
    assert [i for row in rows for i in row["tokens"]] == ids + [plain.eos_token_id] * (-len(ids) % 32)
    assert sum(row["length"] for row in rows) == len(ids)
    assert rows[0]["tokens"].dtype == np.uint16
    assert list(manifest.splits) == ["train"]
    train = manifest.splits["train"]
    assert (train.documents, train.tokens, train.rows) == (len(DOCUMENTS), len(ids), len(rows))
    assert train.bytes == len("".join(DOCUMENTS).encode())
    assert documents_in(out, "train") == DOCUMENTS


def test_a_large_vocabulary_takes_four_bytes_a_token(tmp_path, out):
    alphabet = [chr(0x10000 + i) for i in range(65536)]
    character_tokenizer(alphabet).save_pretrained(tmp_path / "large")
    texts = [alphabet[-1] + alphabet[0]]
    run(write_jsonl(tmp_path / "a.jsonl", texts), out, tokenizer=str(tmp_path / "large"), seq_len=3, val_fraction=0)
    assert LocalDataset(str(out / "train"))[0]["tokens"].tolist() == [65535, 0, 65536]
    assert documents_in(out, "train") == texts


def test_copies_of_a_document_fall_on_one_side_of_the_split(tmp_path, out):
    run(write_jsonl(tmp_path / "twice.jsonl", DOCUMENTS * 2), out, val_fraction=0.2)
    train, val = documents_in(out, "train"), documents_in(out, "val")
    assert not set(train) & set(val)
    assert sorted(train + val) == sorted(DOCUMENTS * 2)
    assert 0.1 < len(val) / len(train + val) < 0.3


@pytest.mark.parametrize(
    ("texts", "fraction", "train", "val"),
    [
        (["a" * 930 + "é" * 70], 0.07, ["a" * 930], ["é" * 70]),
        (["abcd", "efgh", "ij"], 0.3, ["abcd", "efg"], ["h", "ij"]),
        (["abcd", "efgh", "ij"], 0.2, ["abcd", "efgh"], ["ij"]),
        (["ab"] * 100, 0.1, ["ab"] * 90, ["ab"] * 10),
        (["abc"], 1e-9, ["ab"], ["c"]),
    ],
)
def test_with_too_few_documents_validation_is_the_tail(tmp_path, out, texts, fraction, train, val):
    run(write_jsonl(tmp_path / "few.jsonl", texts), out, tokenizer="chars", val_fraction=fraction)
    assert (documents_in(out, "train"), documents_in(out, "val")) == (train, val)


def test_named_splits_stay_out_of_training_and_chars_covers_them(tmp_path, out):
    for name, text in {"a.txt": "abc", "val.txt": "xyz", "test.txt": "ß", "empty.txt": "", "b.png": ""}.items():
        (tmp_path / name).write_text(text, "utf-8")
    options = {"tokenizer": "chars", "val": [str(tmp_path / "val.txt")], "test": [str(tmp_path / "test.txt")]}
    manifest = run(tmp_path, out, **options)
    assert [documents_in(out, split) for split in manifest.splits] == [["abc"], ["xyz"], ["ß"]]
    assert (manifest.skipped_files, manifest.empty_documents, manifest.tokenizer.vocab_size) == (1, 1, 8)


def test_the_bytes_depend_on_neither_the_workers_nor_the_store(corpus, out, s3, capsys):
    manifest = run(corpus, out, tokenizer="bpe:300", workers=1)
    run(corpus, s3, tokenizer="bpe:300", workers=3)

    assert contents(s3) == contents(out)
    assert "train/shard.00001.mds" in contents(out)
    assert documents_in(s3, "val") == documents_in(out, "val")
    assert fingerprint(stored_tokenizer(Store(s3) / "tokenizer")) == manifest.tokenizer.fingerprint
    assert run(corpus, s3, tokenizer="bpe:300") == manifest
    inspect_shards(s3, verify=True)
    assert "verified" in capsys.readouterr().out


def test_an_unchanged_conversion_is_left_alone_even_inside_its_input(corpus, tmp_path, out, notes):
    manifest = run(tmp_path, out, tokenizer="openai-community/gpt2")  # which saves a merges.txt
    written = (out / "manifest.json").stat().st_mtime_ns
    assert run(tmp_path, out, tokenizer="openai-community/gpt2") == manifest
    assert (out / "manifest.json").stat().st_mtime_ns == written
    assert "up to date" in notes.text


def test_changes_need_overwrite_which_removes_only_our_files(corpus, tmp_path, out):
    run(corpus, out)
    with pytest.raises(InputError, match=r"seq_len was 32, is 64.*--overwrite"):
        run(corpus, out, seq_len=64)
    write_jsonl(corpus, ["another text"])
    with pytest.raises(InputError, match=r"input_digest.*--overwrite"):
        run(corpus, out)

    theirs = dict.fromkeys(["notes.txt", "train/notes.txt", "tokenizer/notes.txt"], b"mine")
    for name, data in theirs.items():
        (out / name).write_bytes(data)
    run(corpus, out, val_fraction=0, overwrite=True)
    run(corpus, tmp_path / "fresh", val_fraction=0)
    assert contents(out) == contents(tmp_path / "fresh") | theirs
    assert not (out / "val").exists()


def test_bad_input_loses_nothing(corpus, out):
    run(corpus, out)
    before = contents(out)
    corpus.write_text(corpus.read_text() + "{broken")
    with pytest.raises(InputError, match=f"line {len(DOCUMENTS) + 1}"):
        run(corpus, out, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 1}, "--seq-len 1"),
        ({"val_fraction": 1}, "--val-fraction 1"),
        ({"val_fraction": float("nan")}, "--val-fraction nan"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "Give one of them"),
        ({"tokenizer_like": "openai-community/gpt2"}, "Give one of --tokenizer"),
        ({"max_tokens": 0}, "--max-tokens 0"),
        ({"max_tokens": 1}, "room for no document"),
        ({"min_length": 10_000}, "Lower --min-length"),
        ({"workers": 0}, "--workers 0"),
        ({"tokenizer": "bpe:100"}, "from 257"),
        ({"tokenizer": "char"}, "Did you mean 'chars'"),
        ({"test": ["absent.txt"]}, "'absent.txt' does not exist"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(corpus, out, options, message):
    with pytest.raises(InputError, match=message):
        run(corpus, out, **options)
    assert not out.exists()


def test_validation_is_named_or_held_out_but_not_both(corpus, tmp_path, out):
    with pytest.raises(InputError, match="Give one of them"):
        run(corpus, out, val_fraction=0.1, val=[str(write_jsonl(tmp_path / "val.jsonl", ["a"]))])


@given(st.lists(st.text(min_size=1), min_size=1), st.integers(1, 6), st.integers(2, 40), st.integers(2, 4))
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_documents_come_back_and_the_workers_change_nothing(tmp_path_factory, texts, repeats, seq_len, workers):
    folder = tmp_path_factory.mktemp("any")
    texts = [text * repeats**2 for text in texts]
    source = write_jsonl(folder / "a.jsonl", texts)
    run(source, folder / "one", seq_len=seq_len, val_fraction=0, workers=1)
    run(source, folder / "many", seq_len=seq_len, val_fraction=0, workers=workers)
    assert documents_in(folder / "one", "train") == texts
    assert contents(folder / "one") == contents(folder / "many")


def test_inspect_reports_the_lengths_of_documents_that_span_batches(tmp_path, out, capsys):
    manifest = run(write_jsonl(tmp_path / "a.jsonl", ["a", "abc", "word " * 1000]), out, val_fraction=0)
    assert manifest.splits["train"].document_tokens == {"min": 2, "median": 4, "p95": 5000, "max": 5001}
    inspect_shards(str(out), verify=False)
    assert "5,001" in capsys.readouterr().out


def test_token_files_are_taken_as_they_are(tmp_path, out):
    ids = [5, 50256, *range(1200)]
    np.array(ids, np.uint16).tofile(tmp_path / "train.bin")
    np.array([7, 8], np.uint16).tofile(tmp_path / "val.bin")
    manifest = run(tmp_path, out, tokenizer="openai-community/gpt2")
    dataset = LocalDataset(str(out / "train"))
    assert [i for n in range(len(dataset)) for i in dataset[n]["tokens"][: dataset[n]["length"]]] == ids
    assert [(split.documents, split.tokens) for split in manifest.splits.values()] == [(2, 1202), (1, 2)]

    with pytest.raises(InputError, match="holds ids already"):
        run(tmp_path, out, overwrite=True)
    np.array([60000], np.uint16).tofile(tmp_path / "val.bin")
    with pytest.raises(InputError, match="holds the id 60000"):
        run(tmp_path, out, tokenizer="openai-community/gpt2", overwrite=True)


def test_a_dialogue_that_does_not_fit_starts_a_row(tmp_path, out, notes):
    pairs = [("a", "b"), ("c" * 30, "d" * 28), ("e" * 100, "f" * 10)]
    manifest = run(write_pairs(tmp_path / "a.jsonl", pairs), out, seq_len=100, val_fraction=0, too_long="split")
    dataset = LocalDataset(str(out / "train"))
    rows = [dataset[i] for i in range(len(dataset))]
    assert (manifest.kind, manifest.splits["train"].longer_than_a_row) == ("dialogue", 1)
    assert [bool(row["flags"][0] & STARTS_DOCUMENT) for row in rows] == [True, True, False]
    assert not any(row["flags"][row["length"] :].any() for row in rows)
    assert all(p in text and r in text for text, (p, r) in zip(documents_in(out, "train"), pairs, strict=True))
    assert "longer than --seq-len" in notes.text


def test_no_split_is_silently_empty(corpus, tmp_path, out):
    with pytest.raises(InputError, match="no documents for the val split"):
        run(corpus, out, val=[str(write_jsonl(tmp_path / "empty.jsonl", [""]))])
    with pytest.raises(InputError, match="nothing to train on"):
        run(write_jsonl(tmp_path / "one.jsonl", ["a"]), out)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged: it has"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"), "is damaged: its hash"),
    ],
)
def test_verify_and_cat_name_a_damaged_shard(corpus, out, damage, message):
    run(corpus, out)
    damage(out / "train/shard.00001.mds")
    with pytest.raises(InputError, match=f"train/shard.00001.mds {message}"):
        inspect_shards(str(out), verify=True)
    with pytest.raises(InputError, match=f"train/shard.00001.mds {message}"):
        cat(str(out), "train")


def test_a_split_that_exactly_fills_its_shards_is_counted_in_full(tmp_path, out):
    rows = (4096 - 256) // (2 * 32 + 8)
    manifest = run(write_jsonl(tmp_path / "a.jsonl", ["x" * 31] * 2 * rows), out, val_fraction=0)
    train = manifest.splits["train"]
    assert (train.documents, train.tokens, train.rows) == (2 * rows, 64 * rows, 2 * rows)
    assert list(contents(out / "train")) == ["index.json", "shard.00000.mds", "shard.00001.mds"]


def test_input_that_changes_between_the_passes_is_refused(corpus, out, monkeypatch):
    monkeypatch.setattr(Store, "check_writable", lambda store: write_jsonl(corpus, DOCUMENTS[1:]))
    with pytest.raises(InputError, match="input changed"):
        run(corpus, out)
    assert not (out / "manifest.json").exists()


def test_an_unknown_keyword_is_refused(corpus, out):
    with pytest.raises(TypeError, match="val_fractoin"):
        run(corpus, out, val_fractoin=0.1)
