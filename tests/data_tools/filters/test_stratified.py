import csv
import json
import logging
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from data_tools.common.errors import InputError
from data_tools.output.inspection import read_documents
from data_tools.pipeline import convert
from tests.data_tools.converting import run

ROWS = [
    {"text": f"{label} text {n}", "label": label}
    for label, count in {"b": 60, "a": 30, "c": 10}.items()
    for n in range(count)
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, rows):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
        return name
    with open(name, "w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def converted(*inputs, out="out", **flags):
    manifest = convert(inputs, out, **{"tokenizer": "bytes", "seq_len": 16, "label_field": "label"} | flags)
    return manifest, {split: list(read_documents(out, split)) for split in manifest.splits}


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("holdout", [{"val_fraction": 0.1}, {"val_count": 10}])
def test_every_row_comes_back_and_validation_is_stratified(name, holdout):
    manifest, splits = converted(save(name, ROWS), **holdout)
    assert (manifest.kind, manifest.labels) == ("labelled", ["a", "b", "c"])
    assert Counter(row["label"] for row in splits["val"]) == {"b": 6, "a": 3, "c": 1}
    assert splits["train"] == [row for row in ROWS if row not in splits["val"]]


def test_later_inputs_are_never_held_out_and_never_repeat_a_held_out_text():
    _, before = converted(save("rows.csv", ROWS), out="before", val_count=10)
    more = [{"text": f"more {n}", "label": "a"} for n in range(50)]
    manifest, after = converted("rows.csv", save("more.jsonl", more + before["val"][:2]), val_count=10)
    assert after == {"train": before["train"] + more, "val": before["val"]}
    assert manifest.duplicate_documents == 2


def test_numbers_are_labels_in_their_own_order_and_truncated_texts_are_counted(caplog):
    rows = [{"query": "x" * size, "label": label} for size, label in ((16, 10), (17, 2.0), (40, "2"))]
    manifest, splits = converted(save("rows.jsonl", rows), val_fraction=0)
    assert (manifest.labels, manifest.splits["train"].longer_than_a_row) == (["2", "10"], 2)
    assert [row["text"] for row in splits["train"]] == ["x" * 16] * 3


@pytest.mark.parametrize(
    ("label", "message"), [("", "label 'label' is missing"), ("d", "no training row has the label 'd'")]
)
def test_a_bad_label_is_reported_with_its_row_or_skipped_on_request(label, message):
    flags = {"test": [save("test.csv", [ROWS[0], {"text": "odd", "label": label}])]}
    with pytest.raises(InputError, match=f"test.csv, line 3: .*{message}"):
        converted(save("rows.csv", ROWS), **flags)
    manifest, splits = converted("rows.csv", skip_bad=True, **flags)
    assert (manifest.bad_records, splits["test"]) == (1, ROWS[:1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label_field": "lable"}, "Did you mean 'label'"),
        ({"val_count": 98}, "97 can be spared"),
        ({"val_count": 5, "val_fraction": 0.1}, "Give one of them"),
        ({"val_count": 5, "label_field": None}, "is for labelled rows"),
        ({"max_tokens": 100}, "not for labelled rows"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        converted(save("rows.csv", ROWS), **flags)


def test_generated_rows_are_read_whatever_the_first_input_calls_its_columns():
    first = save("rows.csv", [{"query": row["text"], "category": row["label"]} for row in ROWS])
    _, splits = converted(
        first, save("new.jsonl", ROWS[:1]), label_field="category", text_field="query", val_fraction=0
    )
    assert splits["train"] == ROWS + ROWS[:1]


def test_a_label_that_only_a_later_input_has_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("data_tools"), "propagate", True)
    converted(save("rows.jsonl", ROWS), save("more.jsonl", [{"text": "new", "label": "bb"}]))
    assert "none of their rows is held out: bb." in caplog.text


def convert_labels(tmp_path, out, labels):
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((f"text {n}", label) for n, label in enumerate(labels))])
    return run(tmp_path / "labels.csv", out, label_field="label", val_fraction=0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([n / 200 for n in range(200)], "labels are scores"),
        ([f"0,{n}" for n in range(1, 200)], "labels are scores"),
        (["a", "['a', 'b']"], "line 3: .* a list"),
        (["a", "[3]"], "line 3: .* a list"),
    ],
)
def test_scores_and_lists_are_no_classes(tmp_path, out, labels, message):
    with pytest.raises(InputError, match=message):
        convert_labels(tmp_path, out, labels)


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["Card lost", "card_lost", "other"], "'Card lost' and 'card_lost'"),
        (["1", "1.0", "2"], "'1' and '1.0'"),
        (["a", "b", "a|b"], "looks like a list"),
        (["1", "1.5", "2"], "no order among them"),
        (["-1", "1", "+", "-", "[spam]"], None),
    ],
)
def test_labels_that_may_not_be_meant_as_they_are_get_a_warning(tmp_path, out, notes, labels, warning):
    assert len(convert_labels(tmp_path, out, labels * 4).labels) == len(labels)
    assert warning in notes.text if warning else "WARNING" not in notes.text
